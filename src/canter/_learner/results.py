"""What an update gives back, and the mean of that over many updates."""

import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

Results = dict[tuple[Any, ...], Tensor]  # ("metric", name), ("batch", *key), ("gradient", i), OK
OK, TOTAL = ("ok",), ("total",)
PACKED = "metrics"  # (PACKED, *names) is a vector of scalar metrics: one output in place of many


def metrics_of(results: Results) -> dict[str, Tensor]:
    out: dict[str, Tensor] = {}
    for (kind, *names), value in results.items():
        if kind == PACKED:
            out.update(zip(names, value.unbind(), strict=True))
        elif kind == "metric":
            out[names[0]] = value
    return out


def packed(results: Results) -> Results:
    usual = ("metric", 0, torch.float32, results[OK].device)
    scalars = {key: x for key, x in results.items() if (key[0], x.ndim, x.dtype, x.device) == usual}
    if not scalars:
        return results
    rest = {key: x for key, x in results.items() if key not in scalars}
    return {(PACKED, *(name for _, name in scalars)): torch.stack([*scalars.values()])} | rest


class History:
    """The results of a series of updates, by phase."""

    def __init__(self) -> None:
        self._values: dict[tuple[int, tuple[Any, ...]], list[Tensor]] = defaultdict(list)
        self._rows: dict[tuple[int, tuple[object, ...]], list[int]] = defaultdict(list)

    def add(self, phase: int, columns: Results, rows: Sequence[int]) -> None:
        """Each column is [updates, ...], and `rows` has the size of each update's batch."""
        for key, column in columns.items():
            if key[0] in (PACKED, "batch") or (key[0] == "metric" and column.ndim == 1):
                self._values[phase, key].append(column)
                self._rows[phase, key] += rows

    def means(self) -> dict[str, float]:
        """Of each scalar metric over the updates that gave it, weighted by their rows."""
        means: dict[str, float] = {}
        for place in sorted(self._values, key=lambda place: place[0]):  # the last phase's counts
            (kind, *names), rows = place[1], self._rows[place]
            if kind != "batch":
                values = _joined(self._values[place]).tolist()
                columns = zip(*values, strict=True) if kind == PACKED else [values]
                totals = (sum(map(operator.mul, column, rows)) for column in columns)
                means.update(zip(names, (total / sum(rows) for total in totals), strict=True))
        return dict(sorted(means.items()))

    def entries(self, updates: int) -> dict[tuple[str, ...], Tensor]:
        """What every one of the updates added to its batch, joined along the rows."""
        return {
            key[1:]: _joined(values).flatten(0, 1)
            for (phase, key), values in sorted(self._values.items(), key=lambda item: item[0][0])
            if key[0] == "batch" and len(self._rows[phase, key]) == updates
        }


def _joined(columns: list[Tensor]) -> Tensor:
    return columns[0] if len(columns) == 1 else torch.cat(columns)
