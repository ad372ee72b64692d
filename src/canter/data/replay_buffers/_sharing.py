"""Moving a table into memory that other processes can open."""

from collections.abc import Iterator

from canter._errors import UsageError
from canter._storage.memory import Block, ProcessLock, check_sharing
from canter.data.replay_buffers._columns import ArrayColumn
from canter.data.replay_buffers._layout import name
from canter.data.replay_buffers._table import Table


def share(table: Table, example: object) -> None:
    check_sharing()
    with table.lock:
        is_new = table.layout is None
        try:
            if example is not None:
                entries, batch = table._take_apart(example, False)
                if is_new:
                    table._lay_out_like(example, entries, batch)
                table._checked(entries, batch)
            if not table.is_shared:
                for block, used in list(_shareable(table)):
                    block.share(used)
                table.lock = ProcessLock(table.lock)
        except BaseException:
            if is_new:
                table.layout = None
            raise
        table._settled = True


def _shareable(table: Table) -> Iterator[tuple[Block, int | None]]:
    if table.layout is None:
        raise UsageError("an empty buffer needs share(example), with a batch like those to come")
    if table.frames:
        raise UsageError("a compact buffer cannot be shared between processes")
    for path, column in table.columns.items():
        if type(column) is not ArrayColumn:
            raise UsageError(
                f"{name(path)} cannot be shared between processes: that needs tensors in a "
                "LazyTensorStorage on the CPU, or in a LazyMemmapStorage"
            )
        yield column.block, table.ring.used
    for block in (
        table.ring.block,
        *table.sampler._blocks(),
        *(table.runs.blocks() if table.runs else ()),
        *([table.successors.gaps] if table.successors else ()),
    ):
        yield block, None
