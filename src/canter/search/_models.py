"""What a search steps through: a stateless env, or a learned model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor, nn

from canter._errors import SpecError, UsageError
from canter._keys import Key, Leaves, Path, as_keys, as_path, build, leaves, show
from canter.data.specs.discrete import Categorical, Choice
from canter.envs import EnvBase, SerialEnv
from canter.envs.batched import _unbridged

PLAYER, LEGAL, STATE, ACTION = ("player",), ("action_mask",), ("state",), ("action",)
DONE, TERMINATED, TRUNCATED = ("done",), ("terminated",), ("truncated",)


class Outcome(NamedTuple):
    """One step of every row. A flag is None if it is false throughout."""

    state: Leaves
    reward: Tensor
    done: Tensor | None
    terminated: Tensor | None
    passes: Tensor | None  # whether the other player is now to move


def read(entries: Leaves, path: Path) -> Tensor:
    if not isinstance(value := entries.get(path), Tensor):
        present = ", ".join(map(show, entries)) or "nothing"
        raise SpecError(f"the search needs the tensor {show(path)}, but the root has {present}")
    return value


class EnvModel:
    """A stateless env, stepped with any number of rows."""

    def __init__(self, env: EnvBase) -> None:
        if isinstance(env, SerialEnv):  # its envs are alike, and one stateless env serves for all
            env = env._each(_unbridged)[0]
        layout, name = env._step_layout, type(getattr(env, "base_env", env)).__name__
        if env.batch_locked:
            raise UsageError(
                f"{name} keeps its state to itself, so it cannot be searched: a search needs a "
                "stateless env, with batch_locked = False, or a LearnedModel"
            )
        actions = env.full_action_spec_unbatched.leaves()
        self.action: Path
        self.spec: Any
        self.action, self.spec = next(iter(actions.items()), (ACTION, None))
        if (
            len(actions) != 1
            or not isinstance(self.spec, Choice)
            or self.spec._choices_shape.numel() != 1
        ):
            raise UsageError(f"a search needs one discrete action, but {name} has {actions}")
        rewards = env.full_reward_spec_unbatched.leaves()
        if [spec.shape.numel() for spec in rewards.values()] != [1] or layout.ends != [DONE]:
            raise UsageError(f'a search needs one reward and one "done" at the root of {name}')
        self.env, self.actions, (self.reward,) = env, self.spec.n, rewards
        mask = env._action_masks.get(self.action)
        self.legal = LEGAL if mask is None else mask.paths[0]
        specs = layout.observations | layout.states
        self.shapes = {path: spec.shape[len(env.batch_size) :] for path, spec in specs.items()}
        self.paths = list(specs)
        self.players = 2 if PLAYER in self.paths else 1
        if PLAYER in specs and not (
            isinstance(specs[PLAYER], Categorical)
            and (specs[PLAYER].n, self.shapes[PLAYER].numel()) == (2, 1)
        ):
            raise UsageError(
                f'"player" tells a search which of two players is to move, so it must be a '
                f"Categorical(2); that of {name} is {specs[PLAYER]}"
            )
        self.device = env.device or torch.device("cpu")

    def check(self, root: Leaves, size: torch.Size) -> None:
        """Refuse roots, flattened from the batch size `size`, that are not this env's."""
        for path, shape in self.shapes.items():
            if (found := read(root, path).shape[1:]) != shape:
                raise SpecError(
                    f"{show(path)} has shape {list(size + found)}, but roots of batch size "
                    f"{list(size)} need {list(size + shape)}"
                )

    def start(self, root: Leaves) -> Leaves:
        return {path: root[path].to(self.device) for path in self.paths}

    def step(self, state: Leaves, action: Tensor) -> Outcome:
        count = len(action)
        # The env may write over its input.
        player = state[PLAYER].reshape(count).clone() if self.players == 2 else None
        given = self.tensordict(state | {self.action: self.encode(action)}, count)
        out = leaves(self.env._next_of(given))
        return Outcome(
            {path: out.get(path, state[path]) for path in self.paths},
            out[self.reward],
            out[DONE],
            out[TERMINATED],
            None if player is None else out[PLAYER].reshape(count) != player,
        )

    def random_actions(self, state: Leaves, count: int) -> Tensor:
        scores = torch.rand(count, self.actions, device=self.device)
        if (legal := state.get(self.legal)) is not None:
            legal = legal.bool().reshape(scores.shape)
            if not legal.any(1).all():
                raise UsageError("the env has a state with no legal action, though it is not done")
            scores = scores.where(legal, -1)
        return scores.argmax(1)

    def encode(self, index: Tensor) -> Tensor:
        """Actions as the env takes them."""
        return self.spec._from_index(index.reshape(index.shape + self.spec._choices_shape))

    def tensordict(self, entries: Leaves, count: int) -> TensorDict:
        return build(entries, (count,), self.env._step_layout.groups, self.env.device)

    def openings(self, count: int) -> TensorDictBase:
        """The first positions of `count` episodes. The env may give any number at a time."""
        parts = []
        while count > 0:
            first = self.env.reset(TensorDict(batch_size=[count], device=self.env.device))
            parts.append(first.reshape(-1)[:count])
            count -= len(parts[-1])
        return torch.cat(parts)


class LearnedModel(nn.Module):
    """Networks for a search to step through in place of an env, as in MuZero.

    Args:
        representation: maps the entries `in_keys` of the roots to states [roots, ...].
        dynamics: maps states and action indices [roots] to `(next states, rewards)`, or to
            `(next states, rewards, terminated)`. A reward is that of the player who acted.
        players: with 2, they move in turn, and one's gain is the other's loss.

    The roots' `"action_mask"` is obeyed if they have one. Below the roots, a logit of -inf rules
    an action out.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.search import GumbelSearch, LearnedModel
    >>> model = LearnedModel(lambda x: x, lambda x, action: (x + 1, (action == 2).float()))
    >>> network = lambda x: (torch.zeros(len(x), 3), torch.zeros(len(x)))
    >>> GumbelSearch(model, network, 16)(TensorDict(observation=torch.zeros(4)))["action"]
    tensor(2)
    """

    def __init__(
        self,
        representation: Callable[..., Tensor],
        dynamics: Callable[[Tensor, Tensor], tuple[Tensor, ...]],
        *,
        in_keys: Key | list[Key] = "observation",
        players: int = 1,
    ) -> None:
        super().__init__()
        if players not in (1, 2):
            raise ValueError(f"players must be 1 or 2, got {players!r}")
        self.representation, self.dynamics = representation, dynamics
        self.in_keys, self.players = as_keys(in_keys), players


class LatentModel:
    """A `LearnedModel`, with the methods of `EnvModel`."""

    action, legal, reward = ACTION, LEGAL, ("reward",)

    def __init__(self, model: LearnedModel) -> None:
        self.model, self.players = model, model.players
        self.paths = [as_path(key) for key in model.in_keys]

    def start(self, root: Leaves) -> Leaves:
        inputs = [read(root, path) for path in self.paths]
        state = self.model.representation(*inputs)
        if not isinstance(state, Tensor) or state.shape[:1] != inputs[0].shape[:1]:
            raise SpecError("the representation must return one tensor, with a row for each root")
        self.dynamics = self.model.dynamics
        return {STATE: state}

    def step(self, state: Leaves, action: Tensor) -> Outcome:
        out: Any = self.dynamics(state[STATE], action)
        if not isinstance(out, tuple | list) or len(out) not in (2, 3):
            raise SpecError(
                "the dynamics must return (state, reward) or (state, reward, terminated)"
            )
        if out[0].shape != state[STATE].shape:
            raise SpecError(
                f"the dynamics turned states of shape {list(state[STATE].shape)} "
                f"into {list(out[0].shape)}"
            )
        if out[0].dtype != state[STATE].dtype:
            raise SpecError(
                f"the dynamics turned states of {state[STATE].dtype} into {out[0].dtype}: "
                "let the representation give that dtype"
            )
        ended = out[2] if len(out) == 3 else None
        if ended is not None and getattr(ended, "dtype", None) != torch.bool:
            raise SpecError("the dynamics must give terminated as booleans, such as chance > 0.5")
        passes = torch.ones_like(action, dtype=torch.bool) if self.players == 2 else None
        return Outcome({STATE: out[0]}, out[1], ended, ended, passes)

    def encode(self, index: Tensor) -> Tensor:
        return index

    def tensordict(self, entries: Leaves, count: int) -> TensorDict:
        return build(entries, (count,))


Model = EnvModel | LatentModel
