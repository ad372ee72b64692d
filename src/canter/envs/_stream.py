"""The one stepping loop. Rollouts, collectors and evaluation all run it."""

from collections.abc import Callable
from typing import Literal

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from canter._capture import Capture
from canter._errors import NonFiniteError
from canter._keys import MASK, Leaves, Path, align, build, show, with_time
from canter._storage.state import from_state, to_state
from canter._trees import State
from canter.envs._acting import Acting
from canter.envs._array_path import ArrayPath
from canter.envs._core import EnvCore
from canter.envs._frame import Rows, check_whole
from canter.envs._layout import LOST, any_row
from canter.envs._path import STEP, BasePath
from canter.envs._tensordict_path import TensorDictPath

Until = Literal["any", "all"] | None


class Stream:
    """An endless stream of real transitions from one env, taken a batch at a time."""

    def __init__(
        self, env: EnvCore, *, general: bool = False, capture: Capture | None = None
    ) -> None:
        self.env, self.layout = env, env._step_layout
        in_place = env._in_place and not general and not (capture and env._traceable)
        self.path: BasePath = (ArrayPath if in_place else TensorDictPath)(env, capture)
        self.finished: Rows = None  # to be reset before the next step
        self.age = np.zeros((), np.int64)  # steps into each env's episode

    def restart(self, given: TensorDictBase | None = None) -> None:
        self.env._check_open()
        self.path.restart(given)
        self.finished, self.age = None, np.zeros((), np.int64)

    def run(
        self,
        steps: int,
        acting: Acting | None,
        until: Until = None,
        between: Callable[[], object] | None = None,
    ) -> Leaves:
        """Take `steps` steps, or fewer if `until` is met. Finished envs are otherwise reset."""
        self.env._check_open()
        path = self.path
        path.begin(steps, acting)
        path.may_reset, path.may_run_ahead = until is None, between is None
        step, reset = path.step, path.reset
        active: Rows = None
        finished, taken = self.finished, 0
        try:
            for taken in range(steps):
                if finished is not None:
                    if until is None:
                        reset(finished)
                    elif until == "any":
                        break
                    else:
                        active = np.asarray(~finished if active is None else active & ~finished)
                        if not active.any():
                            break
                if between is not None and taken:
                    between()
                finished = step(active)
                if path.is_done:
                    break
        except Exception:
            if taken:  # a NaN is often what broke the policy or the simulator, a step later
                self._check(path.take())
            raise
        self.finished = finished
        data = path.take()
        self.ended = self._ended(data)
        if STEP in data:
            data[MASK] = any_row([data[STEP]], self.ended.ndim)
        if ("next", *LOST) in data:
            data[MASK] = data.get(MASK, True) & ~any_row([data["next", *LOST]], self.ended.ndim)
        if until == "all":
            self._pad(data)
        self._check(data)
        self.age = self._age_at(self.ended.numpy(force=True), self.ended.shape[-1])
        self.env._remember_entries(path.root())
        return data

    def truncate(self, data: Leaves) -> None:
        """Mark the last step as truncated, in the envs whose episode is still open."""
        last = (slice(None),) * len(self.path.batch_size) + (-1,)
        for group in self.layout.flag_groups:
            done, truncated = (data["next", *group, name] for name in ("done", "truncated"))
            truncated[last] |= ~done[last]
            done[last] = True

    def tensordict(self, data: Leaves, device: torch.device | None = None) -> TensorDict:
        acting = self.path.acting
        extra_dims = self.path.groups | (acting.groups if acting else {})
        return with_time(build(data, self.ended.shape, extra_dims, device or self.env.device))

    def state_dict(self) -> State:
        return {
            "root": to_state(self.path.root()),
            "memory": [list(path) for path in self.path.memory],
            "acted": self.path.acted,
            "finished": None if self.finished is None else torch.tensor(self.finished),
            "age": torch.tensor(self.age),
        }

    def load_state_dict(self, state: State) -> None:
        root = from_state(state["root"], self.path.batch_size)
        self.path.load({path: value.to(self.env.device) for path, value in root.items()})
        self.path.memory = [tuple(path) for path in state["memory"]]
        self.path.acted = state.get("acted", False)
        self.finished = None if state["finished"] is None else state["finished"].numpy().copy()
        self.age = state["age"].numpy().copy()

    def _ended(self, data: Leaves) -> Tensor:
        return self.layout.finished(data, len(self.path.batch_size) + 1, ("next",))

    def _pad(self, data: Leaves) -> None:
        """After an env's first episode, repeat its last transition with reward 0."""
        ended, time = self.ended, self.ended.ndim - 1
        real = (ended.cumsum(-1) - ended.long()) == 0
        source = real.cumsum(-1) - 1
        index = (*torch.meshgrid(*map(torch.arange, ended.shape), indexing="ij")[:time], source)
        mask = real & data.pop(MASK, real)
        for path, value in data.items():
            data[path] = value[index] if time or not real.all() else value
        for path in self.layout.rewards:
            reward = data["next", *path]
            data["next", *path] = reward.where(align(real, reward), 0)
        data[MASK] = mask

    def _age_at(self, ended: np.ndarray, time: int) -> np.ndarray:
        """How many steps of its episode each env has taken before `time`."""
        since = (ended[..., :time] * np.arange(1, time + 1)).max(-1, initial=0)
        return np.asarray(np.where(since > 0, time - since, self.age + time))

    def _check(self, data: Leaves) -> None:
        """Raise for the earliest value that is not finite, and for actions that got rounded."""
        layout, ndim = self.layout, len(self.path.batch_size) + 1
        # In the order in which they come about within a step.
        outputs = list(self.path.acting.outputs & data.keys()) if self.path.acting else []
        from_policy = dict.fromkeys([*layout.actions, *sorted(outputs)])
        paths = [*layout.observations, *from_policy]
        paths += [("next", *path) for path in (*layout.observations, *layout.rewards)]
        faults: list[tuple[int, int, list[int], Path]] = []
        for order, path in enumerate(paths):
            value = data[path]
            if not isinstance(value, Tensor) or not value.is_floating_point():
                continue
            if not _is_finite(value):
                # Masked logits are rightly -inf.
                bad = value.isnan() if path in outputs else ~value.isfinite()
                places = any_row([bad], ndim).nonzero().tolist()
                faults += [(place[-1], order, place[:-1], path) for place in places]
        if faults:
            raise NonFiniteError(self._describe(data, *min(faults)))
        for path, spec in layout.actions.items():
            if spec.dtype is not None:
                check_whole(data[path], spec.dtype, path)

    def _describe(self, data: Leaves, time: int, _: int, row: list[int], path: Path) -> str:
        kind = "NaN" if data[path][(*row, time)].isnan().any() else "infinity"
        env = f"env {row[0] if len(row) == 1 else row}" if row else "the env"
        age = int(self._age_at(self._ended(data).numpy(force=True), time)[tuple(row)])
        if (
            path[1:] if path[0] == "next" else path
        ) not in self.layout.carried | self.layout.rewards:
            return (
                f"the policy returned {kind} in {show(path)} for {env} at step {age + 1} of its "
                "episode; look for a learning rate that is too high, or inputs that are too large"
            )
        when = f"at step {age + 1} of its episode" if path[0] == "next" else "on reset"
        key = show(path[1:] if path[0] == "next" else path)
        return f"{env} returned {kind} in {key} {when}; run check_env_specs(env) to find the cause"


def _is_finite(value: Tensor) -> bool:
    """False may be a false alarm. On a small batch, torch takes four times as long as numpy."""
    if value.is_cpu and value.dtype in (torch.float32, torch.float64) and value.numel() < 2**15:
        return bool(np.isfinite(value.numpy(force=True)).all())
    return bool(value.sum().isfinite())
