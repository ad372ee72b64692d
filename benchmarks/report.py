"""Decides which rows changed between two commits, and writes that as Markdown."""

import math
import statistics
from dataclasses import dataclass, field

from common import table, text

THRESHOLD = 0.05
STANDARD_ERRORS = 4


@dataclass
class Comparison:
    """One row's seconds a call. For each pair of processes, its turns: (base, head)."""

    pairs: list[list[tuple[float, float]]] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)  # by "base" and "head"

    def _gains(self):
        """A pair's median ignores pauses, and neighbouring turns share the machine's mood."""
        return [statistics.median(math.log(a / b) for a, b in turns) for turns in self.pairs]

    @property
    def change(self):
        """In calls a second."""
        return math.expm1(statistics.fmean(self._gains()))

    @property
    def noise(self):
        """Taken between pairs, as one process can be faster than the next for all its life."""
        gains = self._gains()
        return STANDARD_ERRORS * statistics.stdev(gains) / math.sqrt(len(gains))

    @property
    def large(self):
        return not self.errors and abs(self.change) > THRESHOLD

    @property
    def verdict(self):
        if not self.large or abs(math.log1p(self.change)) <= self.noise:
            return None
        return "improved" if self.change > 0 else "worsened"


def duration(seconds):
    size, unit = next((x for x in ((1, "s"), (1e-3, "ms")) if seconds >= x[0]), (1e-6, "µs"))
    return f"{seconds / size:.2f} {unit}"


def ops(times):
    rate = 1 / statistics.median(times)
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.2f}"


def cells(name, row):
    base, head = zip(*(turn for turns in row.pairs for turn in turns), strict=True)
    change = f"{row.change:+.1%} ± {row.noise:.1%}"
    change = f"**{change}, {row.verdict}**" if row.verdict else change
    times = duration(max(head)), duration(statistics.fmean(head))
    return text(name), *times, ops(head), ops(base), change


def report(rows, base, head, machine):
    compared = {name: row for name, row in rows.items() if not row.errors}
    verdicts = [row.verdict for row in compared.values()]
    flagged = sorted((k for k in compared if rows[k].verdict), key=lambda k: rows[k].change)
    ordered = [*flagged, *(name for name in compared if name not in flagged)]
    parts = [
        f"## Benchmarks of {text(head)} against {text(base)}",
        f"**Improved: {verdicts.count('improved')}. Worsened: {verdicts.count('worsened')}.** "
        f"Compared: {len(compared)}. Not compared: {len(rows) - len(compared)}.",
        table(
            ["Name", "Max", "Mean", "Ops", "Ops on the base", "Change"],
            [cells(name, rows[name]) for name in ordered],
        ),
        "Max and Mean are the time of a call, over the turns. Ops is calls a second in the median "
        f"turn, and Change is that of Ops, with its noise. A row is flagged if its change is over "
        f"{THRESHOLD:.0%} and beyond its noise. Measured on {text(machine)}.",
    ]
    failures = [
        (text(name), side, text(error))
        for name, row in rows.items()
        for side, error in row.errors.items()
    ]
    if failures:
        parts.append(table(["Not compared", "Fails on the", "Error"], failures))
    return "\n\n".join(parts) + "\n"
