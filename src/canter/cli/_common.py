"""What the commands share."""

import gc
import importlib
import statistics
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from canter._errors import score_text

Workers = Annotated[
    int | None,
    typer.Option(metavar="N", help="Runs at once. By default, as the cores and the memory allow."),
]
Ray = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="A Ray cluster for a study's trials.")
]
Trust = Annotated[bool, typer.Option("--trust-code", help="Import the code that the run names.")]


def import_library() -> None:
    """Import torch and the trainers, and keep the garbage collector away from all that they make.

    Those objects last as long as the process. Searching them, again and again as they are made and
    once more at the exit, takes a good part of a short command.
    """
    if "torch" in sys.modules or not gc.isenabled():  # the process is somebody else's
        return
    gc.disable()
    try:
        importlib.import_module("canter.trainers")
    finally:
        gc.freeze()
        gc.enable()


def summary(result: Any) -> str:
    low, high, count = min(result.returns), max(result.returns), len(result.returns)
    return (
        f"mean return {score_text(result.mean_return)} over {count} episodes, "
        f"from {score_text(low)} to {score_text(high)}"
    )


def over_seeds(scores: Sequence[float]) -> str:
    deviation = f", with deviation {score_text(statistics.stdev(scores))}" if scores[1:] else ""
    return f"mean return {score_text(statistics.fmean(scores))} over {len(scores)} seeds{deviation}"


def sorted_out(
    algorithm: str | None, env: str | None, words: list[str] | None
) -> tuple[str | None, str | None, list[str]]:
    """ALGO and ENV may be left out, and the parser then takes settings for them."""
    rest = [word for word in (algorithm, env, *(words or ())) if word is not None]
    names: list[str | None] = []
    for _ in range(2):
        is_name = rest and not ("=" in rest[0] and "/" not in rest[0].partition("=")[0])
        names.append(rest.pop(0) if is_name else None)
    return names[0], names[1], rest
