"""Progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import sys
from collections.abc import Callable, Iterator
from typing import Any

_LINES = 20


@contextlib.contextmanager
def progress(total: int, frames: int, seconds: float) -> Iterator[Callable[[Any], None]]:
    """Yields a function to call with the trainer after each update."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

    marks = [(frames, seconds)]

    def status(trainer: Any) -> str:
        marks.append((trainer.frames, trainer.seconds))
        # The first batch, which may have been compiled for, says little about the rest.
        if len(marks) == 3 and marks[0] == (frames, seconds):
            del marks[0]
        del marks[:-50]
        speed = (marks[-1][0] - marks[0][0]) / max(marks[-1][1] - marks[0][1], 1e-9)
        left = datetime.timedelta(seconds=round(max(total - trainer.frames, 0) / speed))
        score = trainer.metrics.get("return")
        return (
            f"return {'-' if score is None else f'{score:.1f}'}  {speed:,.0f} frames/s  {left} left"
        )

    console = Console(stderr=True)
    if not console.is_terminal:

        def line(trainer: Any) -> None:
            before, text = marks[-1][0], status(trainer)
            if trainer.frames * _LINES // total > before * _LINES // total:
                print(
                    f"{trainer.frames:,} of {total:,} frames  {text}", file=sys.stderr, flush=True
                )

        yield line
        return
    columns = BarColumn(24), TaskProgressColumn(), TextColumn("{task.description}")
    with Progress(*columns, console=console, refresh_per_second=4) as bar:
        task = bar.add_task("starting", total=total, completed=frames)
        yield lambda trainer: bar.update(
            task, completed=trainer.frames, description=status(trainer)
        )
