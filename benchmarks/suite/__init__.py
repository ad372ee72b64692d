"""Every benchmark, written once. `make bench`, peers.py and compare.py all time these rows."""

from fnmatch import fnmatchcase

from . import envs, losses, memory, replay, returns, search, simulators, whole

MODULES = whole, envs, simulators, returns, replay, losses, search, memory
GROUPS = {group.name: group for module in MODULES for group in module.GROUPS}
ROWS = {f"{g.name}/{row.name}": (g, row) for g in GROUPS.values() for row in g.rows}
PATTERNS = "paths of the form PART/TABLE/ROW/SIDE, or their first steps, where * matches anything"


def select(patterns=(), skip=()):
    """For each chosen row, the labels of its chosen sides."""

    def matches(path, pattern):
        return fnmatchcase(path, pattern) or fnmatchcase(path, f"{pattern}/*")

    sides = {f"{name}/{label}": (name, label) for name in ROWS for label in ROWS[name][1].sides}
    for pattern in (*patterns, *skip):
        if not any(matches(path, pattern) for path in sides):
            raise ValueError(f"no row matches {pattern!r}; the tables are {', '.join(GROUPS)}")
    chosen = {}
    for path, (name, label) in sides.items():
        wanted = not patterns or any(matches(path, pattern) for pattern in patterns)
        if wanted and not any(matches(path, pattern) for pattern in skip):
            chosen.setdefault(name, []).append(label)
    return chosen
