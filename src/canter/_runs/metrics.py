"""A run's metrics.csv."""

import contextlib
import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from canter._errors import UsageError
from canter._storage.atomic import atomic_write, sync


class MetricsFile:
    """A row for each call of `log`. Opening it drops any rows after `frames`."""

    def __init__(self, file: Path, columns: Sequence[str], frames: int) -> None:
        self.file = file
        header, *rows = self._rows() or [list(map(as_label, columns))]
        self.columns = header
        self._rewrite(row for row in rows if row and row[0].isdecimal() and int(row[0]) <= frames)

    def _rows(self) -> list[list[str]]:
        text = self.file.read_text("utf-8-sig", "replace") if self.file.is_file() else ""
        whole = text[: text.rfind("\n") + 1]  # a kill or a full disk may have cut the last line
        try:
            rows = list(csv.reader(io.StringIO(whole)))
        except csv.Error as error:
            raise UsageError(f"{self.file} is damaged, so move it away: {error}") from None
        if rows and rows[0][:1] != ["frames"]:
            raise UsageError(f"{self.file} is no longer as the run wrote it, so move it away")
        return rows

    def _rewrite(self, rows: Iterable[list[str]]) -> None:
        padded = (row + [""] * (len(self.columns) - len(row)) for row in rows)
        with atomic_write(self.file) as file:
            file.write(_as_csv([self.columns, *padded]))

    def log(self, metrics: Mapping[str, float]) -> None:
        cells = {as_label(k): f"{x:.7g}" if isinstance(x, float) else x for k, x in metrics.items()}
        if new := [name for name in cells if name not in self.columns]:
            self.columns += new
            self._rewrite(self._rows()[1:])
        with self.file.open("ab") as file:
            file.write(_as_csv([[cells.get(name, "") for name in self.columns]]))

    def rows_after(self, frames: int) -> Iterator[tuple[int, dict[str, float]]]:
        """The frames of each later row, and its other numbers."""
        names = [x[1:] if x[:1] == "'" and as_label(x[1:]) == x else x for x in self.columns[1:]]
        for first, *cells in self._rows()[1:]:
            if int(first) > frames:
                with contextlib.suppress(ValueError):  # a row that was written into by hand
                    yield int(first), {k: float(x) for k, x in zip(names, cells, strict=False) if x}

    def sync(self) -> None:
        with self.file.open("ab") as file:
            sync(file.fileno())


def as_label(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def _as_csv(rows: Iterable[Sequence[object]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue().encode()
