"""Where actions come from: a policy, or chance."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModule
from torch import Tensor, nn

from canter._errors import SpecError, UsageError
from canter._keys import Leaves, Path, as_key, build, groups, leaves, show
from canter.envs._core import EnvCore, draw_actions
from canter.envs._frame import check_shape

Policy: TypeAlias = Callable[..., object]  # usually from a TensorDict to one with actions

_DRAWN_AT_ONCE = 256  # steps of random actions


def action_chunks(env: EnvCore, shape: torch.Size, steps: int) -> Iterator[Leaves]:
    """Unmasked random actions for `steps` steps, many steps at a time, time first."""
    for done in range(0, steps, _DRAWN_AT_ONCE):
        yield draw_actions(env, torch.Size([min(_DRAWN_AT_ONCE, steps - done), *shape]), {})


class Acting:
    """Calls a policy on flat entries, and returns what it wrote."""

    def __init__(
        self, env: EnvCore, policy: Callable[..., object], device: torch.device | None
    ) -> None:
        self.policy = _on_tensordicts(env, policy)
        self.layout = env._step_layout
        self.device, self.env_device = device, env.device or torch.device("cpu")
        self.groups = dict(self.layout.step_groups)  # the policy's own groups are added
        self.outputs: set[Path] = set()  # what it has written besides actions and observations

    def __call__(self, root: Leaves, batch_size: torch.Size) -> Leaves:
        """The policy may change the tensors of `root`, so they must be copies.

        Whatever the env does not observe counts as written, since it may have changed in place.
        """
        if self.device is not None:
            root = {path: value.to(self.device) for path, value in root.items()}
        given = build(root, batch_size, self.groups)
        out = self.policy(given)
        if out is None:
            out = given
        elif not isinstance(out, TensorDictBase):
            raise UsageError(
                f"the policy returned a {type(out).__name__}: it must take a TensorDict and "
                "write the action into it, or be wrapped in a TensorDictModule"
            )
        written = {
            path: value
            for path, value in leaves(out).items()
            if path not in self.layout.carried or value is not root.get(path)
        }
        if len(written) > len(self.layout.actions) and any(len(path) > 1 for path in written):
            self.groups |= groups(out)
        for path, spec in self.layout.actions.items():
            if path not in written:
                raise SpecError(
                    f"the policy wrote no {show(path)}, which the env needs; "
                    f"it wrote: {', '.join(map(show, written)) or 'nothing'}"
                )
            if spec.dtype is not None:
                shape = batch_size + spec.shape[len(self.layout.batch_size) :]
                check_shape(written[path], shape, path)
        self.outputs |= written.keys() - root.keys() - self.layout.actions.keys()
        # A policy may return its own buffer or parameter, which changes later.
        for path, value in written.items():
            if isinstance(value, Tensor):
                written[path] = value.to(self.env_device if self.device else None, copy=True)
        return written


def carry_over(carry: Leaves, written: Leaves, skip: Any) -> Leaves:
    """What the policy sees again at the following step: its outputs, with "next" moved up."""
    out = carry | {p: value for p, value in written.items() if p[0] != "next" and p not in skip}
    out.update((p[1:], v) for p, v in written.items() if p[0] == "next" and p[1:] not in skip)
    return out


def memory_of(written: Leaves) -> list[Path]:
    """The state that a policy passes to itself through "next", which a reset clears."""
    return [path[1:] for path, v in written.items() if path[0] == "next" and isinstance(v, Tensor)]


def device_of(policy: object) -> torch.device | None:
    if not isinstance(policy, nn.Module):
        return None
    return next((tensor.device for tensor in (*policy.parameters(), *policy.buffers())), None)


def _on_tensordicts(env: EnvCore, policy: Callable[..., object]) -> Callable[..., object]:
    """Let a network that takes tensors read the observations and write the actions."""
    if not callable(policy):
        raise TypeError(f"a policy must be callable, got a {type(policy).__name__}")
    if not isinstance(policy, nn.Module) or hasattr(policy, "in_keys"):
        return policy
    inputs = list(inspect.signature(policy.forward).parameters.values())
    if len(inputs) == 1 and (
        inputs[0].name in ("td", "tensordict") or "TensorDict" in str(inputs[0].annotation)
    ):
        return policy
    names = [as_key(path) for path in env._step_layout.observations]
    keys: list[Any] = [p.name for p in inputs if p.default is p.empty]
    if not set(keys) <= set(names):
        keys = ["observation"] if len(keys) == 1 and "observation" in names else names
    if len(keys) != sum(p.default is p.empty for p in inputs):
        raise UsageError(
            f"cannot tell which of the observations {names} {type(policy).__name__} takes: "
            "wrap it in a TensorDictModule, or name the argument of its forward `tensordict`"
        )
    return TensorDictModule(policy, keys, env.action_keys)
