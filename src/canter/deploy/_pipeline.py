"""A policy with its transforms taken out of the env. All their state is in the data."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._errors import UsageError
from canter._keys import Leaves, Path, align, as_key, as_path, build, leaves, show
from canter._sources.preprocessed import Preprocessed, beneath
from canter._sources.views import is_own
from canter.envs import CatFrames, CatTensors, EnvBase, StepCounter, Transform, VecNorm
from canter.envs._layout import chosen, select
from canter.envs.transforms import FrameSkipTransform, NoopResetEnv
from canter.modules._sampling import required

_STEPS = "past_steps"  # of the episode. Like every state, it starts at zero
_CHECKED_STEPS = 100


class Pipeline(nn.Module):
    """Reads what the env beneath the transforms gives, and writes what it takes."""

    def __init__(self, module: nn.Module, env: EnvBase) -> None:
        super().__init__()
        chain = env.chain if isinstance(env, Preprocessed) else []
        layout = beneath(env)._step_layout
        names = (f"past_frames_{number}" for number in itertools.count())
        self.module: Any = module
        self.transforms: Any = nn.ModuleList(_stage(transform, names) for transform in chain)
        self.counts = any(isinstance(stage, _Stateful) for stage in self.transforms)
        self.actions = list(layout.actions)
        read = {as_path(key) for part in (module, *chain) for key in getattr(part, "in_keys", ())}
        reads_all = not hasattr(module, "in_keys") or not all(map(is_own, chain))
        self.observations = [path for path in layout.observations if reads_all or path in read]

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self.transforms:
            return self.module(tensordict)
        out = self.inverted(self.module(self.preprocessed(tensordict)))
        for path in self.actions:
            tensordict.set(path, out.get(path))
        return tensordict.update(out.select("next", strict=False))

    def preprocessed(self, tensordict: TensorDictBase) -> TensorDictBase:
        for path in self.observations:
            required(tensordict, path)
        data = tensordict.exclude("next").copy()
        if self.counts:
            if (steps := data.get(_STEPS, None)) is None:
                device = data.get(self.observations[0]).device
                steps = torch.zeros(*data.shape, 1, dtype=torch.int64, device=device)
            if (fresh := data.get("is_init", None)) is not None:
                steps = steps.masked_fill(fresh.reshape(steps.shape), 0)
            data.set(_STEPS, steps).set(("next", _STEPS), steps + 1)
        for stage in self.transforms:
            if isinstance(stage, _Stateful | CatTensors):
                data = stage(data)
            else:  # a reset is the step that has no reward, and no action before it
                data = stage._reset(data.empty(), data)
        return data

    def inverted(self, data: TensorDictBase) -> TensorDictBase:
        for stage in reversed(self.transforms):
            data = data if isinstance(stage, _Stateful) else stage._inv_call(data)
        return data


def _stage(transform: Transform, names: Iterator[str]) -> nn.Module:
    if not is_own(transform):
        return transform
    if isinstance(transform, CatFrames):
        return _Frames(transform, names)
    if isinstance(transform, StepCounter):
        return _Counter(transform)
    if isinstance(transform, FrameSkipTransform | NoopResetEnv):
        return Transform()
    return transform.clone().freeze() if isinstance(transform, VecNorm) else transform.clone()


class _Stateful(nn.Module):
    pass


class _Frames(_Stateful):
    def __init__(self, like: CatFrames, names: Iterator[str]) -> None:
        super().__init__()
        self.keys = [(source, target, next(names)) for source, target in like._pairs]
        self.count, self.dim = like.N, like.dim
        self.padding = None if like.padding == "same" else like.padding_value

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        fresh = data.get(_STEPS)[..., 0] == 0
        frames = [data.get(source) for source, _, _ in self.keys]
        for frame, (_, target, name) in zip(frames, self.keys, strict=True):
            pad = frame if self.padding is None else torch.full_like(frame, self.padding)
            older = torch.cat([pad] * self.count, self.dim)
            if (past := data.get(name, None)) is not None:
                older = select(fresh, older, past)
            size = frame.shape[self.dim]
            kept = older.narrow(self.dim, size, size * (self.count - 1))
            stack = torch.cat([kept, frame], self.dim)
            data.set(target, stack).set(("next", name), stack)
        return data


class _Counter(_Stateful):
    def __init__(self, like: StepCounter) -> None:
        super().__init__()
        lead = len(like.parent.batch_size)
        self.shapes = {path: spec.shape[lead:] for path, spec in like._added.items()}

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        steps = data.get(_STEPS)[..., 0]
        for path, shape in self.shapes.items():
            zeros = steps.new_zeros((*steps.shape, *shape))
            data.set(path, zeros + align(steps, zeros))
        return data


@torch.no_grad()
def check_pipeline(pipeline: Pipeline, env: Preprocessed) -> None:
    """Refuse transforms that do something else outside `env`, as one with a hidden state does."""
    tap = _Tap()
    state: Leaves = {}
    env.insert_transform(0, tap).eval().set_seed(0)
    size, groups = env.batch_size, env._step_layout.groups
    observed = [
        path
        for path in map(as_path, pipeline.module.in_keys)
        if path in env._step_layout.observations
    ]
    root = env.reset()
    for _ in range(_CHECKED_STEPS):
        ours = pipeline.preprocessed(build(tap.observed | state, size, groups))
        _same(leaves(ours), leaves(root), observed, env.chain)
        root, tap.acted = env.rand_action(root), None
        inverted = leaves(pipeline.inverted(root.copy()))
        step, root = env.step_and_maybe_reset(root)
        _same(inverted, tap.acted or {}, pipeline.actions, env.chain)
        ended = env._step_layout.finished(leaves(step), len(size), ("next",))
        state = {
            p[1:]: x.masked_fill(align(ended, x), 0)
            for p, x in leaves(ours).items()
            if p[0] == "next"
        }


def _same(ours: Leaves, theirs: Leaves, paths: Sequence[Path], chain: list[Transform]) -> None:
    for path in paths:
        a, b = ours.get(path), theirs[path]
        if a is None or a.shape != b.shape or not torch.allclose(a.double(), b.double(), atol=1e-6):
            names = " or ".join(type(part).__name__ for part in chain if not is_own(part))
            raise UsageError(
                f"{names} cannot be taken out of the env, because {show(as_key(path))} then "
                "differs: a deployed transform must treat a step like a reset, and keep no state. "
                "`canter eval` still works; to deploy, make it a wrapper of the env"
            )


class _Tap(Transform):
    """Remembers what the env itself last showed, and the first action that it is then given."""

    _traceable = False

    def __init__(self) -> None:
        super().__init__()
        self.observed: Leaves = {}
        self.acted: Leaves | None = None

    def _keep(self, out: TensorDictBase, rows: Tensor | None) -> TensorDictBase:
        for path in self.parent._step_layout.observations:
            new = out.get(path).clone()
            self.observed[path] = new if rows is None else select(rows, new, self.observed[path])
        return out

    def _step(self, tensordict: TensorDictBase, next_tensordict: TensorDictBase) -> TensorDictBase:
        self.acted = self.acted or leaves(tensordict)
        return self._keep(next_tensordict, chosen(tensordict, "_step"))

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        return self._keep(tensordict_reset, chosen(tensordict, "_reset"))
