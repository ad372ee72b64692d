"""Stacking the frames of stored sequences, as `CatFrames` does in an env."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter._keys import MASK, SLICE_END, TRAJ_IDS, Path, align, show
from canter.envs._layout import any_row


def stack_stored(
    batch: TensorDictBase,
    pairs: list[tuple[Path, Path]],
    count: int,
    dim: int,
    padding: float | None,
) -> TensorDictBase:
    """`padding=None` repeats an episode's first frame. Time is the last batch dimension."""
    is_slices = batch.get(SLICE_END, None) is not None
    if not (is_slices or (batch.ndim and batch.names[-1] == "time")):
        raise UsageError(
            'CatFrames needs consecutive steps, along a last dimension named "time": sample with '
            "a SliceSampler, or store each frame once with a buffer's compact and frame_stacks"
        )
    time, device = batch.ndim - 1, batch.get(pairs[0][0]).device
    steps = torch.arange(batch.shape[-1], device=device).expand(batch.shape)
    starts, opens = _starts(batch, steps == 0, is_slices)
    first = steps.where(starts, 0).cummax(-1).values
    age = steps - first

    def earlier(frames: Tensor, back: int) -> Tensor:
        index = align(steps - age.clamp(max=back), frames).expand_as(frames)
        found = frames.gather(time, index)
        return found if padding is None else found.masked_fill(align(age < back, frames), padding)

    stacks = {}
    for source, target in pairs:
        newest, is_next = batch.get(source), source[0] == "next"
        if (frames := batch.get(source[is_next:], None)) is None:
            raise UsageError(f"to stack {show(source)}, CatFrames needs {show(source[1:])} too")
        older = [earlier(frames, back - is_next) for back in range(count - 1, 0, -1)]
        stacks[target] = torch.cat([*older, newest], dim)
    for path, stack in stacks.items():
        batch.set(path, stack)
    known = opens.gather(-1, first) | (age >= count - 1)
    real = batch.get(MASK, None)
    return batch.set(MASK, known if real is None else real & align(known, real))


def _starts(batch: TensorDictBase, starts: Tensor, is_slices: bool) -> tuple[Tensor, Tensor]:
    """The steps that do not follow the row before, and those that surely open an episode."""

    def flag(path: Path) -> Tensor:
        found = batch.get(path, None)
        return starts & False if found is None else any_row([found.bool()], batch.ndim)

    after_end = flag(("next", "done")).roll(1, -1) & ~starts
    opens = starts & False if is_slices else flag(("is_init",)) | after_end
    if (counts := batch.get("step_count", None)) is not None:
        opens = any_row([counts == 0], batch.ndim)
    breaks = starts | after_end | flag(("is_init",)) | flag(SLICE_END).roll(1, -1) | opens
    if (ids := batch.get(TRAJ_IDS, None)) is not None:
        ids = ids.reshape(batch.shape)
        breaks = breaks | (ids != ids.roll(1, -1))
    return breaks, opens
