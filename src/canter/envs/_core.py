"""Stepping, resetting and seeding an env."""

import numbers
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._capture import is_tracing
from canter._errors import SpecError, UsageError
from canter._keys import Leaves, Path, align, build, groups, leaves, show
from canter._trees import Options
from canter.data.specs.base import Device, Shape
from canter.envs._frame import Arrays, Stepper
from canter.envs._layout import any_row, chosen, select
from canter.envs._masks import Mask
from canter.envs._mdp import step_mdp
from canter.envs._specs import HasSpecs


class EnvCore(HasSpecs):
    """All of `EnvBase` that the stepping loop needs."""

    batch_locked = True  # False lets a stateless env take TensorDicts of any batch size
    _traceable = False  # whether `step` and a masked `reset` can be captured with the policy
    _primed: frozenset[Path] = frozenset()  # entries that a policy may replace under "next"
    # No graph depends on these.
    _unguarded = ("_latest_entries", "_times_used", "_step_layout", "_role_specs")

    def __init__(self, *, device: Device = None, batch_size: Shape | None = None) -> None:
        super().__init__(device, batch_size)
        self.is_closed = False
        self._latest_entries: Leaves = {}  # what each row last showed, for partial steps and resets
        self._times_used = 0  # by which a collector sees that someone else has stepped its env

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        raise NotImplementedError(f"{type(self).__name__} must define _reset(self, tensordict)")

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        raise NotImplementedError(f"{type(self).__name__} must define _step(self, tensordict)")

    def _set_seed(self, seed: int) -> object:
        raise NotImplementedError(f"{type(self).__name__} must define _set_seed(self, seed)")

    def reset(self, tensordict: TensorDictBase | None = None, **kwargs: object) -> TensorDictBase:
        """Start new episodes, and return their first observations.

        A boolean `"_reset"` entry, at the root or beside a nested `"done"`, picks the envs to
        reset. The other rows keep their values.
        """
        if tensordict is None:
            return self._remember_rows(self._checked_reset(None, **kwargs))
        tensordict = self._batched(tensordict)
        return self._reset_into(tensordict, tensordict, **kwargs)

    def _reset_into(
        self, root: TensorDictBase, given: TensorDictBase, **kwargs: object
    ) -> TensorDictBase:
        """`root`, with the rows that `given` picks reset. The env itself sees only `given`."""
        masks = {path[:-1]: mask for path, mask in leaves(given).items() if path[-1] == "_reset"}
        if any(mask.dtype != torch.bool for mask in masks.values()):
            raise SpecError('"_reset" must be a boolean tensor')
        if masks and () not in masks:
            whole = any_row(list(masks.values()), given.ndim)
            partly = any_row([~mask for mask in masks.values()], given.ndim)
            if not is_tracing() and (whole & partly).any():
                raise SpecError(
                    '"_reset" picks only some agents of an env, which resets as a whole'
                )
            given.set("_reset", whole.unsqueeze(-1))
        rows = chosen(given, "_reset")
        old = {path: value for path, value in leaves(root).items() if path[-1] != "_reset"}
        out = self._checked_reset(given, **kwargs)
        new = {path: value for path, value in leaves(out).items() if path[-1] != "_reset"}
        if rows is not None:
            new = {path: self._merge_rows(rows, value, old, path) for path, value in new.items()}
        extra_dims = groups(root) | groups(out)
        return self._remember_rows(build(old | new, out.batch_size, extra_dims, out.device))

    def _merge_rows(self, rows: Tensor, new: Any, given: Leaves, path: Path) -> object:
        """`new` in the chosen rows. The others keep what was given, or what they last showed."""
        for old in (given.get(path), self._latest_entries.get(path)):
            if old is not None and old.shape == new.shape:
                return select(rows, new, old)
        return new

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Take the action in `tensordict`, and write what came of it under `"next"`.

        A boolean `"_step"` entry picks the envs to step. The others stay as they are, with
        reward 0.
        """
        given = self._batched(tensordict)
        if missing := [path for path in self._step_layout.actions if given.get(path, None) is None]:
            raise SpecError(f"the step has no {show(missing[0])}: the policy must write it")
        for path in self._step_layout.states:
            if given.get(path, None) is None and path in self._latest_entries:
                given.set(path, self._latest_entries[path])
        inputs = given.exclude("next")
        for path in self._primed:
            if (value := given.get(("next", *path), None)) is not None:
                inputs.set(path, value)
        out = self._checked_step(inputs)
        if (rows := chosen(given, "_step")) is not None:
            old = leaves(given)
            for path, value in leaves(out).items():
                if path in self._step_layout.rewards:
                    out.set(path, value.where(align(rows, value), 0))
                else:
                    out.set(path, self._merge_rows(rows, value, old, path))
        self._remember_rows(out)
        if (from_policy := given.get("next", None)) is not None:
            out = from_policy.update(out)
        if tensordict.batch_size != given.batch_size:
            tensordict.batch_size = given.batch_size
        return tensordict.set("next", out)

    def step_and_maybe_reset(
        self, tensordict: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        """Step, and return that step with the root of the following one, finished envs reset."""
        tensordict = self.step(tensordict)
        return tensordict, self.maybe_reset(self.step_mdp(tensordict))

    def step_mdp(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        """`step_mdp` with this env's action and reward keys."""
        return step_mdp(next_tensordict, action_keys=self._step_layout.not_carried, reward_keys=[])

    def maybe_reset(self, tensordict: TensorDictBase) -> TensorDictBase:
        """Reset the envs that are done in `tensordict`."""
        entries = leaves(tensordict)
        if not entries.keys() >= set(self._step_layout.ends):
            return tensordict
        rows = self._step_layout.finished(entries, tensordict.ndim)
        return self._reset_rows(tensordict, rows) if rows.any() else tensordict

    def _reset_rows(self, tensordict: TensorDictBase, rows: Tensor) -> TensorDictBase:
        masks: Leaves = {}
        for path in self._step_layout.ends:
            done = tensordict.get(path)
            masks[(*path[:-1], "_reset")] = align(rows, done).expand_as(done)
        given = build(masks, tensordict.batch_size, self._step_layout.groups, tensordict.device)
        # A stateless env has its parameters in the data. Any other must not see the old episode.
        if not self.batch_locked or overrides(self, "reset"):
            return self.reset(tensordict.copy().update(given))
        return self._reset_into(tensordict, given)

    def any_done(self, tensordict: TensorDictBase) -> bool:
        return bool(self._step_layout.finished(leaves(tensordict), tensordict.ndim).any())

    def rand_action(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        """Write random actions, legal ones if the env has an `ActionMask`."""
        if tensordict is None:
            tensordict = TensorDict(batch_size=self.batch_size, device=self.device)
        elif tensordict.ndim < len(self.batch_size):
            tensordict.batch_size = self.batch_size
        extra = tensordict.batch_size[: tensordict.ndim - len(self.batch_size)]
        actions = draw_actions(self, extra, leaves(tensordict))
        return tensordict.update(build(actions, tensordict.batch_size, self._step_layout.groups))

    def rand_step(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        return self.step(self.rand_action(tensordict))

    def set_seed(self, seed: int, static_seed: bool = False) -> int:
        """Seed the env, and return a seed for another one (the same one with `static_seed`).

        Random actions and sampling policies use torch's generator: see `torch.manual_seed`.
        """
        seed = checked_seed(seed)
        self._set_seed(seed)
        return seed if static_seed else derive_seed(seed, 2**32)

    def fake_tensordict(self) -> TensorDict:
        """Zeros with the keys, shapes and dtypes of one step."""
        layout = self._step_layout
        specs = layout.carried | layout.states | layout.actions
        specs |= {("next", *p): spec for p, spec in (layout.carried | layout.rewards).items()}
        zeros = {path: spec.zero() for path, spec in specs.items()}
        return build(zeros, self.batch_size, layout.step_groups, self.device)

    def close(self) -> None:
        """Release the simulator. Closing twice is harmless."""
        self.is_closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"{type(self).__name__}(batch_size={list(self.batch_size)}, device={self.device})"

    def _refuse_keywords(self, kwargs: Options) -> None:
        if kwargs:
            raise TypeError(f"{type(self).__name__}.reset takes no keyword {next(iter(kwargs))!r}")

    def _check_open(self) -> None:
        if self.is_closed:
            raise UsageError(
                "the env is closed; a collector closes it, unless shutdown(close_env=False)"
            )

    def _checked_step(self, tensordict: TensorDictBase) -> TensorDictBase:
        """`_step`, a user's checked against the specs. Rows that were not chosen mean nothing."""
        out = self._step(tensordict)
        if not overrides(self, "_step"):
            return out
        who = f"{type(self).__name__}._step"
        return self._step_layout.conform(out, tensordict.batch_size, self.device, who, step=True)

    def _checked_reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        """`_reset`, a user's checked against the specs. Rows that were not chosen mean nothing."""
        out = self._reset(tensordict, **kwargs)
        if not overrides(self, "_reset"):
            return out
        size = self.batch_size if self.batch_locked else out.batch_size
        who = f"{type(self).__name__}._reset"
        return self._step_layout.conform(out, size, self.device, who, step=False)

    def _next_of(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A step, as a transform takes it."""
        if overrides(self, "step"):
            return self.step(tensordict).get("next")
        return self._checked_step(tensordict)

    def _first_of(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        """A reset, as a transform takes it."""
        return (self.reset if overrides(self, "reset") else self._checked_reset)(
            tensordict, **kwargs
        )

    def _batched(self, tensordict: TensorDictBase) -> TensorDictBase:
        """A shallow copy that has the env's batch size."""
        if not hasattr(tensordict, "batch_size"):
            raise TypeError(
                f"an env takes a TensorDict, not a {type(tensordict).__name__}: "
                'as in env.step(env.reset().set("action", action))'
            )
        out = tensordict.copy()
        if self.batch_locked and out.batch_size != self.batch_size:
            if out.batch_size != self.batch_size[: out.ndim]:
                raise SpecError(
                    f"the TensorDict has batch size {list(out.batch_size)}, "
                    f"but the env has {list(self.batch_size)}"
                )
            out.batch_size = self.batch_size
        return out

    def _remember_rows(self, out: TensorDictBase) -> TensorDictBase:
        self._remember_entries(leaves(out))
        return out

    def _remember_entries(self, entries: Leaves) -> None:
        if self.batch_locked and not is_tracing():
            self._latest_entries.update(entries)
            self._innermost.__dict__["_times_used"] += 1
            for action, mask in self._action_masks.items():
                self._step_layout.actions[action].update_mask(mask(entries))

    @property
    def _innermost(self) -> "EnvCore":
        return self

    @property
    def _in_place(self) -> bool:
        """Whether `_bind` works, and does what `step` and `reset` do."""
        return False

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        raise NotImplementedError

    @cached_property
    def _action_masks(self) -> dict[Path, Mask]:
        """For each masked action, what reads its legal values from the observations."""
        return {}

    @property
    def _restored(self) -> bool:
        """Whether the last `load_state_dict` put the simulator back in its saved episode."""
        return type(self).load_state_dict is not EnvCore.load_state_dict


def draw_actions(env: EnvCore, shape: torch.Size, root: Leaves) -> Leaves:
    """Random actions with `shape` in front. `root` holds the masks, if there are any."""
    actions: Leaves = {}
    for path, spec in env._step_layout.actions.items():
        mask = env._action_masks.get(path)
        if mask is None or mask.paths[0] not in root:
            actions[path] = spec.rand(shape)
        else:
            like = spec.expand(shape + spec.shape) if shape else spec
            actions[path] = like._rand(torch.Size(), like._fit(mask(root)))
    return actions


def overrides(thing: object, *names: str) -> bool:
    """Whether a class from outside canter defines any of these methods."""
    return any(not getattr(type(thing), name).__module__.startswith("canter.") for name in names)


def checked_seed(seed: object) -> int:
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral) or int(seed) < 0:
        raise ValueError(f"a seed is a whole number, 0 or more, not {seed!r}")
    return int(seed)


def derive_seed(seed: int, index: int) -> int:
    """The seed of stream `index`. Neighbouring seeds share no stream, as `seed + index` would."""
    return int(np.random.SeedSequence(seed, spawn_key=(index,)).generate_state(1)[0])
