"""`EnvBase.rollout`: one run of the stepping loop."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase

from canter.envs._acting import Acting, device_of
from canter.envs._core import EnvCore
from canter.envs._stream import Stream, Until
from canter.envs._tensordict_path import TensorDictPath


def rollout(
    env: EnvCore,
    max_steps: int,
    policy: Callable[..., object] | None,
    callback: Callable[[Any, TensorDictBase], object] | None,
    *,
    until: Until,
    auto_reset: bool,
    cast: bool,
    start: TensorDictBase | None,
    set_truncated: bool,
) -> TensorDictBase:
    if max_steps < 1:
        raise ValueError(f"max_steps must be at least 1, got {max_steps}")
    if start is None and not auto_reset:
        raise ValueError("rollout(auto_reset=False) needs a tensordict to start from")
    acting = None if policy is None else Acting(env, policy, device_of(policy) if cast else None)
    stream = Stream(env, general=start is not None or callback is not None)
    path = stream.path
    if auto_reset:
        stream.restart(start)
    else:
        assert isinstance(path, TensorDictPath)
        path.adopt(env.maybe_reset(start))

    def between() -> None:
        assert isinstance(path, TensorDictPath)
        assert callback is not None
        last = path.rows[-1]
        root = path.tensordict(path.now | {key: last[key] for key in stream.layout.actions}).clone()
        callback(env, root)
        path.adopt(root)

    data = stream.run(int(max_steps), acting, until, None if callback is None else between)
    if set_truncated:
        stream.truncate(data)
    return stream.tensordict(data)
