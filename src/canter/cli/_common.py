"""What the commands share."""

import gc
import importlib
import sys
from typing import Annotated, Any

import typer

from canter._errors import score_text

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
