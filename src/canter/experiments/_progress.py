"""A study's progress on standard error: one live table on a terminal, and plain lines elsewhere."""

import datetime
import statistics
import time
from collections import Counter, defaultdict
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from canter._errors import score_text
from canter._runs.trust import printable
from canter.experiments._trial import Result, Trial
from canter.trainers._progress import say

_ROWS = 20


class Progress:
    """`planned` counts the trials of each group, and `envs` names the env of each."""

    def __init__(self, show: bool) -> None:
        self.planned: Counter[str] = Counter()
        self.envs: dict[str, str] = {}
        self.results: dict[Path, Result] = {}
        self._by_group: dict[str, list[Result]] = defaultdict(list)
        self._running: dict[Path, Trial] = {}
        self._show = show
        self._live: Live | None = None
        self._began: tuple[float, float] | None = None  # the time, and the trials done by then

    def __enter__(self) -> Self:
        if self._show and (console := Console(stderr=True)).is_terminal:
            self._live = Live(console=console, get_renderable=self.table, refresh_per_second=2)
            self._live.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._live is not None:
            self._live.stop()

    def add(self, group: str, result: Result) -> None:
        """A trial that has ended."""
        self.results[result.folder] = result
        self._by_group[group].append(result)

    def started(self, trial: Trial) -> None:
        self._running[trial.folder] = trial
        self._began = self._began or (time.monotonic(), self._done())

    def paused(self, trial: Trial) -> None:
        del self._running[trial.folder]

    def ended(self, trial: Trial, result: Result) -> None:
        self.paused(trial)
        self.add(trial.group, result)
        if self._show and self._live is None:
            what = result.message if result.score is None else score_text(result.score)
            say(
                printable(
                    f"{trial.group} {trial.folder.name} {result.state}: {what}; {self._sum()}"
                )
            )

    def _done(self) -> float:
        """In trials, with the share that each running one has logged."""
        return len(self.results) + sum(map(_share, list(self._running.values())))

    def _sum(self) -> str:
        total, left = self.planned.total(), ""
        if self._began and (gained := (done := self._done()) - self._began[1]) > 0.01:
            seconds = (time.monotonic() - self._began[0]) * max(total - done, 0) / gained
            left = f", {datetime.timedelta(seconds=round(seconds))} left"
        return f"{len(self.results)} of {total} trials{left}"

    def table(self) -> Table:
        """The best groups so far come first, after those that are running."""
        running = Counter(trial.group for trial in list(self._running.values()))
        ended = {group: list(self._by_group.get(group, ())) for group in list(self.planned)}
        scores = {k: [x.score for x in own if x.score is not None] for k, own in ended.items()}
        means = {group: statistics.fmean(own) for group, own in scores.items() if own}
        best = {self.envs.get(group): group for group in sorted(means, key=means.__getitem__)}
        table = Table("Setting", caption=self._sum(), caption_justify="left", box=None)
        for name in ("Done", "Running", "Failed", "Mean return", "Best run", ""):
            table.add_column(name, justify="right")
        shown = sorted(ended, key=lambda x: (x not in best.values(), not running[x]))[:_ROWS]
        for group in (own for own in ended if own in shown):
            failed = sum(own.failed for own in ended[group])
            table.add_row(
                Text(printable(group)),
                f"{len(ended[group]) - failed}/{self.planned[group]}",
                str(running[group] or ""),
                Text(str(failed or ""), "red"),
                *(
                    score_text(f(scores[group])) if scores[group] else ""
                    for f in (statistics.fmean, max)
                ),
                "best so far" * (group in best.values()),
            )
        return table


def _share(trial: Trial) -> float:
    try:
        with (trial.folder / "metrics.csv").open("rb") as file:
            file.seek(max(file.seek(0, 2) - 4096, 0))
            last = file.read().split(b"\n")[-2]
        return min(int(last.partition(b",")[0]) / trial.total_frames, 1)
    except (OSError, IndexError, ValueError):  # it has no row yet
        return 0
