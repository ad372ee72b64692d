"""A table's state as a tree of tensors and JSON values. Call these under the table's lock."""

import json

from canter._errors import UsageError
from canter._trees import Options, State
from canter.data.replay_buffers._columns import Commit
from canter.data.replay_buffers._issued import Issued
from canter.data.replay_buffers._layout import Layout, name
from canter.data.replay_buffers._table import CPU, Table

VERSION = 1


def _settings(table: Table) -> Options:
    """What a buffer must have in common with the one that was saved."""
    stacks = table.frame_stacks
    settings = {
        "max_size": table.storage.max_size,
        "ndim": table.storage.ndim,
        "storage": "objects" if table.any_object else table.storage._format,
        **table.sampler._settings(),
        "episode tracking (traj_key, end_key)": table.episode_keys,
        "compact": stacks is not None,
        "frame_stacks": sorted(stacks.items()) if stacks else None,
    }
    return json.loads(json.dumps(settings))  # as they would be read back


def table_state(table: Table) -> dict[str, object]:
    """The tensors and streams in it are views of the table."""
    state = {"version": VERSION, "settings": _settings(table), "layout": None}
    if table.layout is None:
        return state
    table.repair()
    ring = table.ring
    return state | {
        "layout": json.dumps(table.layout.to_json()),
        "lanes": ring.num_envs,
        "ring": ring.state(),
        "columns": {_label(path): c.state(ring.used) for path, c in table.columns.items()},
        "frames": {_label(frames.stack.path): frames.state() for frames in table.frames},
        "episodes": table.runs.state(ring.written) if table.runs else None,
        "sampler": table.sampler._state(),
        **({"successors": table.successors.state()} if table.successors else {}),
    }


def _label(path: tuple[str, ...]) -> str:
    return json.dumps(path)


def table_loader(table: Table, saved: State) -> Commit:
    """Check `saved`, and return the function that loads it. An empty table gets its layout."""
    if saved["version"] != VERSION:
        raise UsageError(
            f"the save has version {saved['version']} and this canter reads version {VERSION}"
        )
    for key, value in _settings(table).items():
        if (theirs := saved["settings"].get(key)) != value:
            raise UsageError(f"the saved buffer has {key} = {theirs}, but this one has {value}")
    if saved["layout"] is None:
        return lambda: table.empty(keep_count=False)
    layout, num_envs = Layout.from_json(json.loads(saved["layout"])), saved["lanes"]
    if table.layout is None:
        table.lay_out(layout, num_envs, CPU)
    else:
        _check_same(table.layout, layout)
    if num_envs != table.ring.num_envs:
        raise UsageError(
            f"the saved buffer has {num_envs} envs, but this one has {table.ring.num_envs}"
        )

    ring = table.ring.restored(saved["ring"])
    commits = table.sampler._loaders(saved.get("sampler", {}), ring)
    for path, column in table.columns.items():
        commits.append(column.loader(saved["columns"][_label(path)], ring.used))
    for frames in table.frames:
        commits += frames.loaders(saved["frames"][_label(frames.stack.path)], ring.written)
    if table.runs:
        commits += table.runs.loaders(saved["episodes"], ring.written, with_last=False)
    if table.successors and "successors" in saved:
        commits += table.successors.loaders(saved["successors"], ring)

    def commit() -> None:
        table.ring.empty(keep_count=True)  # if this is cut short, no half-loaded row is served
        for step in commits:
            step()
        table.ring.block.array[:] = ring.block.array
        if table.runs and table._rule:  # from the rows: a save may have compared other entries
            newest = None
            if len(ring):
                newest = table._read(ring.span(ring.written - num_envs, ring.written))
                table.runs.resume_after(table._rule.evidence(newest, num_envs)[1])
            if table.successors and "successors" not in saved:
                table.successors.adopt(table.runs.age.array, newest)
        table.issued = Issued()
        table.sampler._reindex()
        table.ring.changing = False

    return commit


def _check_same(ours: Layout, theirs: Layout) -> None:
    for path in {**ours.fields, **theirs.fields}:
        here, there = ours.fields.get(path, "nothing"), theirs.fields.get(path, "nothing")
        if here != there:
            raise UsageError(f"for {name(path)} the save has {there}, but this buffer has {here}")
    if ours.form != theirs.form:
        raise UsageError(f"saved rows nest as {theirs.form}, but this buffer's as {ours.form}")
