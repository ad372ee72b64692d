"""The class that every env derives from."""

from collections.abc import Callable
from typing import Any, ClassVar

from tensordict import TensorDictBase

from canter.envs._acting import Policy
from canter.envs._check import check_env_specs
from canter.envs._core import EnvCore
from canter.envs._rollout import rollout


class EnvBase(EnvCore):
    """An environment that reads and writes TensorDicts.

    A subclass sets its specs and defines `_reset`, `_step` and `_set_seed`. `_step` returns the
    next observations, `"reward"`, and any of `"done"`, `"terminated"` and `"truncated"`: the
    other flags are filled in. Define `state_dict` and `load_state_dict` too, if a saved collector
    should continue in the middle of an episode.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.data import Categorical, Composite, Unbounded
    >>> from canter.envs import EnvBase
    >>> class Walk(EnvBase):
    ...     def __init__(self):
    ...         super().__init__()
    ...         self.observation_spec = Composite(position=Unbounded((1,)))
    ...         self.action_spec = Categorical(2)
    ...     def _reset(self, tensordict):
    ...         return TensorDict(position=torch.zeros(1))
    ...     def _step(self, tensordict):
    ...         position = tensordict["position"] + 1 + tensordict["action"]
    ...         return TensorDict(position=position, reward=-torch.ones(1), done=position >= 4)
    ...     def _set_seed(self, seed):
    ...         pass
    >>> Walk().rollout(10, lambda td: td.set("action", torch.tensor(1)))["next", "position"]
    tensor([[2.],
            [4.]])
    """

    _transformed: ClassVar[Callable[["EnvBase", Any], "EnvBase"]]  # TransformedEnv, which sets it

    def rollout(
        self,
        max_steps: int,
        policy: Policy | None = None,
        callback: Callable[[Any, TensorDictBase], object] | None = None,
        *,
        auto_reset: bool = True,
        auto_cast_to_device: bool = False,
        break_when_any_done: bool | None = None,
        break_when_all_done: bool | None = None,
        return_contiguous: bool = False,
        tensordict: TensorDictBase | None = None,
        set_truncated: bool = False,
    ) -> TensorDictBase:
        """Run `policy`, or random actions, for up to `max_steps` steps. Time is the last dimension.

        Args:
            callback: called between steps as `callback(env, root_of_the_next_step)`.
            auto_reset: reset first. If False, start from `tensordict`.
            auto_cast_to_device: move the policy's inputs to the device of its parameters.
            break_when_any_done: stop as soon as one env is done. This is the default. With both
                `break_` flags False, finished envs are reset and the rollout goes on.
            break_when_all_done: run until every env has finished once. The later rows of a
                finished env repeat its last transition with reward 0, and
                `("collector", "mask")` marks the real rows.
            return_contiguous: has no effect, since the result is always contiguous.
            tensordict: the input of the first reset, or the first root.
            set_truncated: mark the last step as truncated and done.
        """
        if break_when_any_done and break_when_all_done:
            raise TypeError("break_when_any_done and break_when_all_done cannot both be True")
        any_done = not break_when_all_done if break_when_any_done is None else break_when_any_done
        return rollout(
            self,
            max_steps,
            policy,
            callback,
            until="all" if break_when_all_done else "any" if any_done else None,
            auto_reset=auto_reset,
            cast=auto_cast_to_device,
            start=None if tensordict is None else self._batched(tensordict),
            set_truncated=set_truncated,
        )

    def append_transform(self, transform: object) -> "EnvBase":
        """This env with `transform` on top."""
        return EnvBase._transformed(self, transform)

    def check_env_specs(self, **options: Any) -> None:
        """`check_env_specs(env)`, as a method."""
        check_env_specs(self, **options)
