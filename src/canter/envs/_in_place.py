"""Envs that are written for the in-place protocol, and the bridge to it from any other env."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import torch
from tensordict import TensorDictBase

from canter._errors import SpecError
from canter._keys import Leaves, build, leaves, show
from canter._storage.state import from_state, to_state
from canter._trees import State
from canter.envs._core import overrides
from canter.envs._frame import (
    Arrays,
    Frame,
    Rows,
    Stepper,
    check_whole,
    has_numpy_dtype,
    read,
    write,
)
from canter.envs._layout import chosen
from canter.envs._plain_data.modules import ModuleData
from canter.envs._specs import ROLES
from canter.envs.base import EnvBase

STEPPING_METHODS = ("_step", "_reset", "step", "reset")


class InPlaceEnv(EnvBase):
    """An env that defines `_bind`. Its `_step` and `_reset` follow from that."""

    @property
    def _in_place(self) -> bool:
        on_cpu = self.device is None or self.device.type == "cpu"
        return on_cpu and not self._primed and not overrides(self, *STEPPING_METHODS)

    @cached_property
    def _own(self) -> tuple[Frame, Stepper]:
        frame = Frame(self._step_layout)
        return frame, self._bind(frame.now, frame.next)

    def _specs_changed(self) -> None:
        super()._specs_changed()
        self.__dict__.pop("_own", None)

    def __getstate__(self) -> State:
        return {name: value for name, value in super().__getstate__().items() if name != "_own"}

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self._check_open()
        frame, stepper = self._own
        layout = self._step_layout
        for path, spec in layout.actions.items():
            write(frame.now[path], tensordict.get(path), path)
            if spec.dtype is not None:
                check_whole(tensordict.get(path), spec.dtype, path)
        for path in layout.states:
            if (value := tensordict.get(path, None)) is None:
                raise SpecError(f"the step has no {show(path)}: start from what reset returns")
            write(frame.now[path], value, path)
        rows = self._rows(tensordict, "_step")
        if rows is None or rows.any():
            stepper.step(rows if self.batch_size else None)
        return self._tensordict(read(frame.next))

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        self._refuse_keywords(kwargs)
        self._check_open()
        frame, stepper = self._own
        rows = self._rows(tensordict, "_reset")
        if rows is None or rows.any():
            stepper.reset(rows if self.batch_size else None)
        return self._tensordict(read({path: frame.now[path] for path in self._step_layout.carried}))

    def _rows(self, tensordict: TensorDictBase | None, name: str) -> Rows:
        rows = chosen(tensordict, name)
        return None if rows is None else rows.numpy(force=True)

    def _tensordict(self, entries: Leaves) -> TensorDictBase:
        out = build(entries, self.batch_size, self._step_layout.groups)
        return out if self.device is None else out.to(self.device)


class Bridge(InPlaceEnv):
    """Gives the in-place protocol to an env that has only `step` and `reset`.

    The env gets back its own last output, whatever transforms further out make of it. Only
    actions, and observations that its `state_spec` lists, come from the caller. Once seeded, it
    also has torch's global generator to itself, so that its data does not depend on which other
    envs share its process.
    """

    def __init__(self, env: EnvBase) -> None:
        super().__init__(batch_size=env.batch_size)
        self.env = env
        for role in ROLES:
            self._set_role_spec(role, env._role_spec(role).to("cpu"))
        self.observation_spec = self.state_spec.clone().update(self.observation_spec)
        self._action_masks, self._primed = env._action_masks, env._primed
        self._root: Leaves = {}
        self._data = ModuleData(env)
        self.offered: TensorDictBase | None = None  # the user's input to the next reset
        self._random: torch.Tensor | None = None
        layout = self._step_layout
        for path, spec in (layout.carried | layout.actions | layout.rewards).items():
            if not has_numpy_dtype(spec):
                raise SpecError(f"a batched env cannot hold {show(path)}, of dtype {spec.dtype}")

    def _bind(self, now: Arrays, next: Arrays) -> Stepper:
        env, layout = self.env, self._step_layout
        inputs = {path: now[path] for path in layout.actions | layout.states}
        dropped = layout.actions | layout.rewards

        def given(entries: Leaves, rows: Rows) -> TensorDictBase:
            if rows is not None:
                entries = entries | {("_step",): torch.tensor(rows).unsqueeze(-1)}
            return build(entries, env.batch_size, layout.groups).to(env.device)

        def step(rows: Rows) -> None:
            root = self._root | read(inputs)
            with self._own_generator():
                root |= leaves(env.step(given(root, rows)).get("next"))
            for path, array in next.items():
                write(array, root[path], path)
            self._root = {path: value for path, value in root.items() if path not in dropped}

        def reset(rows: Rows) -> None:
            offered, self.offered = self.offered, None
            with self._own_generator():
                if rows is None or offered is not None:
                    self._root = leaves(env.reset(offered))
                else:
                    mask = torch.tensor(rows, device=env.device)
                    self._root = leaves(env._reset_rows(given(self._root, None), mask))
            for path in layout.carried:
                if path not in self._root:
                    raise SpecError(f"reset returned no {show(path)}, which state_spec lists")
                fresh = now[path] if rows is None else now[path].copy()
                write(fresh, self._root[path], path)
                if rows is not None:
                    now[path][rows] = fresh[rows]

        return Stepper(step, reset)

    def _set_seed(self, seed: int) -> None:
        self._random = torch.Generator().manual_seed(seed).get_state()
        with self._own_generator():
            self.env.set_seed(seed)

    @contextmanager
    def _own_generator(self) -> Iterator[None]:
        if self._random is None:
            yield
            return
        outside = torch.get_rng_state()
        torch.set_rng_state(self._random)
        try:
            yield
        finally:
            self._random.copy_(torch.get_rng_state())
            torch.set_rng_state(outside)

    def close(self) -> None:
        self.env.close()
        super().close()

    def state_dict(self) -> State:  # type: ignore[override]
        random = None if self._random is None else self._random.clone()
        state = {"env": self.env.state_dict(), "root": to_state(self._root), "random": random}
        return state | {"data": self._data.save()}

    def load_state_dict(self, state: State) -> None:  # type: ignore[override]
        self._data.load(state.get("data"))
        self.env.load_state_dict(state["env"])
        self._root = from_state(state["root"], self.batch_size)
        self._random = None if state["random"] is None else state["random"].clone()

    @property
    def _restored(self) -> bool:
        return self.env._restored or self._data.restored


def in_place(env: EnvBase) -> EnvBase:
    """`env` itself if it can step in place, and otherwise a bridge to it."""
    return env if env._in_place else Bridge(env)
