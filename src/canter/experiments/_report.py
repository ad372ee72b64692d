"""The report on some runs."""

import os
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from canter._errors import UsageError
from canter._storage.atomic import atomic_write
from canter.experiments import _figures, _writing
from canter.experiments._comparison import Comparison, has_ended, text
from canter.experiments._plots import PICTURES
from canter.experiments._reading import read
from canter.experiments._statistics import Estimate
from canter.record._files import check_place
from canter.trainers._setup import Place

_FORMS = (".html", *_writing.TEXTS, *PICTURES)
_SHOWN = 40  # rows of a table on a terminal


class Report:
    """What `report` found.

    Attributes:
        scores: for each env and setting, the final score of each run. The best setting is first.
        estimates: for each (env, setting), the interquartile mean of those, with its interval.
        notes: what a reader must know, such as that runs failed or that seeds are too few.

    >>> import tempfile
    >>> from canter.experiments import report, sweep
    >>> with tempfile.TemporaryDirectory() as out:
    ...     _ = sweep("ppo", "CartPole-v1", seeds=[0], total_frames=512, out=out, progress=False)
    ...     list(report(out).estimates)
    [('CartPole-v1', 'ppo')]
    """

    def __init__(self, comparison: Comparison, against: str) -> None:
        self._comparison, self._against = comparison, against
        self.scores: dict[str, dict[str, list[float]]] = comparison.scores
        self.estimates: dict[tuple[str, str], Estimate] = comparison.estimates
        self.notes: list[str] = comparison.notes

    def show(self) -> None:
        """Print the tables, but for that of the keys, and the notes."""
        console = Console()
        console = console if console.is_terminal else Console(width=1000)
        for own in (x for x in self._comparison.tables if x.columns[-1] != "Values"):
            table = Table(
                title=own.title, title_justify="left", title_style="bold", box=None, pad_edge=False
            )
            for name, is_number in zip(own.columns, _writing.numeric(own), strict=True):
                table.add_column(name, justify="right" if is_number else "left", overflow="fold")
            for row in own.rows[:_SHOWN]:
                table.add_row(*(Text(text(value)) for value in row))
            rest = len(own.rows) - _SHOWN
            console.print(table, *[f"and {rest} more rows, which a file has"] * (rest > 0), "")
        console.print(Text("\n".join(self.notes)))

    def save(self, file: Place) -> None:
        """Write it as .html, .md or .tex, its final scores as .csv, or its picture."""
        form = _checked(file := Path(file).expanduser())
        if form in PICTURES:
            content = _figures.picture(self._comparison, self._against, form[1:])
        elif form == ".html":
            svg = _figures.picture(self._comparison, self._against, "svg")
            content = _writing.as_html(self._comparison, svg).encode()
        else:
            content = _writing.TEXTS[form](self._comparison).encode()
        with atomic_write(file) as stream:
            stream.write(content)


def report(
    folders: Place | Sequence[Place],
    *,
    out: Place | Sequence[Place] = (),
    metric: str | None = None,
    against: str = "frames",
) -> Report:
    """Compare the runs in studies or any other folders, and write the files `out`.

    Runs whose configs differ only in their seed are one setting. With a `metric` of metrics.csv,
    that takes the place of the return. No code that a run names is imported.

    >>> import tempfile
    >>> from canter.experiments import report, sweep
    >>> with tempfile.TemporaryDirectory() as out:
    ...     _ = sweep("ppo", "CartPole-v1", seeds=[0], total_frames=512, out=out, progress=False)
    ...     len(report(out, out=f"{out}/scores.csv").scores["CartPole-v1"]["ppo"])
    1
    """
    for file in (files := _paths(out)):
        _checked(file)
    settings, searched = read(
        _paths(folders), [metric] if metric else ["return", "eval_return"], against
    )
    if not settings:
        raise UsageError("there are only trials of a search: `canter resume` finishes its study")
    curves = [run.curves for own in settings for run in own.runs if has_ended(run)]
    is_offline = any("return" not in own and "eval_return" in own for own in curves)
    name = metric or ("eval_return" if is_offline else "return")
    comparison = Comparison(settings, searched, name, is_chosen=metric is not None)
    sizes = [len(own) for own in comparison.scores.values()]
    if max(sizes) > _figures.MAX_SETTINGS or len(sizes) > _figures.MAX_ENVS:
        comparison.notes.append(
            f"The picture has the best {_figures.MAX_SETTINGS} settings, "
            f"of at most {_figures.MAX_ENVS} envs."
        )
    found = Report(comparison, against)
    for file in files:
        found.save(file)
    return found


def _paths(places: Place | Sequence[Place]) -> list[Path]:
    return [
        Path(x).expanduser()
        for x in ([places] if isinstance(places, str | os.PathLike) else places)
    ]


def _checked(file: Path) -> str:
    if file.suffix.lower() not in _FORMS:
        raise UsageError(f"a report's name ends in one of {', '.join(_FORMS)}, unlike {file}")
    check_place(file)
    return file.suffix.lower()
