"""Where the sequences of a batch start, for a recurrent module."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._keys import SLICE_END, Key, as_path, show
from canter.data._order import Order, differs, order_of


def row_flags(batch: TensorDictBase, key: Key) -> Tensor | None:
    flag = batch.get(key, None)
    return None if flag is None else flag.bool().reshape(batch.shape)


def is_slices(batch: TensorDictBase) -> bool:
    """Whether a slice sampler drew the batch. Its mark outlasts a `reshape`, as names do not."""
    return batch.get(SLICE_END, None) is not None


def sequence_order(batch: TensorDictBase, in_keys: Sequence[Key], told: bool) -> Order | None:
    """`order_of` for a module with these `in_keys`, which may have been `told` to take sequences.

    A state that carries over proves a link even where a transform has changed the observations.
    One that does not proves nothing: an earlier pass may have written the state under "next".
    """
    key, *states, init, _ = (as_path(key) for key in in_keys)
    time, linked = batch.ndim - 1, None
    state, after = batch.get(states[0], None), batch.get(("next", *states[0]), None)
    if state is not None and after is not None and state.shape == after.shape:
        linked = ~differs(state.roll(-1, time), after, batch.ndim) & _is_set(after, batch)
    trusted = told and state is None
    return order_of(
        batch, time, reads=[key], ignored=states, init=init, settled=linked, trusted=trusted
    )


def sequence_starts(
    batch: TensorDictBase, in_keys: Sequence[Key], order: Order | None, device: torch.device
) -> Tensor:
    """The steps [*batch] that do not follow from the one before them."""
    init = in_keys[-2]
    marked, done, ended = (row_flags(batch, key) for key in (init, "done", ("next", "done")))
    if marked is None and ended is None and done is not None:
        raise KeyError(f"episode starts need {show(init)}: add an InitTracker to the env")
    starts = torch.zeros(batch.shape, dtype=torch.bool, device=device) if marked is None else marked
    # Within "next", an episode's end shows as "done". Marks go before the flags under "next",
    # which n-step returns move to earlier rows.
    for last in (done, ended if marked is None else None, None if order is None else order.breaks):
        starts = starts if last is None else starts | last.roll(1, -1)
    if (state := batch.get(in_keys[1], None)) is not None:  # only a reset clears it
        is_set = _is_set(state, batch)
        starts = starts | (is_set.roll(1, -1) & ~is_set)
    return starts


def _is_set(state: Tensor, batch: TensorDictBase) -> Tensor:
    return (state != 0).flatten(batch.ndim).any(-1)
