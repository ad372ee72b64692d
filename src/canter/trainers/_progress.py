"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import sys
from collections.abc import Callable, Iterator, Mapping

from canter import _ranks
from canter._errors import score_text
from canter.trainers._loop import Loop
from canter.trainers._recorder import Best

_LINES = 20
_SILENCE = 60.0  # the most seconds between two plain lines
_REFRESH = 0.25
_ACTIVITIES = ("env", "policy", "env+policy", "replay", "update")


@contextlib.contextmanager
def progress(
    total: int, frames: int, seconds: float, best: Best
) -> Iterator[Callable[[Loop], None]]:
    """Yields a function to call with the trainer after each update."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    marks = [(frames, seconds)]
    scores: dict[str, float] = {}

    def status(trainer: Loop) -> str:
        marks.append((trainer.frames, trainer.seconds))
        # The first batches, which may have been compiled for, say little about the rest.
        if len(marks) == 3 and marks[0] == (frames, seconds):
            del marks[0]
        del marks[: -40 if console.is_terminal else -3]
        speed = (marks[-1][0] - marks[0][0]) / max(marks[-1][1] - marks[0][1], 1e-9)
        left = datetime.timedelta(seconds=round(max(total - trainer.frames, 0) / max(speed, 1e-3)))
        if "return" in trainer.metrics:
            scores["return"] = trainer.metrics["return"]
        if best.latest is not None:
            scores["evaluation"] = best.latest
        shown = (
            "  ".join(f"{name} {score_text(score)}" for name, score in scores.items()) or "return -"
        )
        return f"{shown}  {speed:,.0f} frames/s  {left} left"

    def line(trainer: Loop) -> None:
        before, when = marks[-1]
        is_due = trainer.frames * _LINES // total > before * _LINES // total
        if is_due or trainer.seconds > when + _SILENCE:
            say(f"{trainer.frames:,} of {total:,} frames  {status(trainer)}")

    def draw(trainer: Loop) -> None:
        if trainer.seconds > marks[-1][1] + _REFRESH or trainer.frames >= total:
            bar.update(task, completed=trainer.frames, description=status(trainer))

    console = Console(stderr=True)
    if not console.is_terminal or frames >= total:
        yield line
        return
    columns = BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=total, completed=frames)
        yield draw


def say(text: str) -> None:
    if _ranks.rank():
        return
    with contextlib.suppress(OSError):  # a closed terminal or pipe is no reason to lose a run
        print(text, file=sys.stderr, flush=True)


def breakdown(timings: Mapping[str, float]) -> str:
    total = sum(timings.values())
    rest = sorted(timings.keys() - set(_ACTIVITIES), key=lambda name: (name == "other", name))
    names = [name for name in _ACTIVITIES if name in timings]
    names += [name for name in rest if timings[name] >= total / 200]
    shares = (f"{name} {timings[name]:.1f} s ({timings[name] / total:.0%})" for name in names)
    return f"time: {', '.join(shares)}"
