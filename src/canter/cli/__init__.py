"""The `canter` command. Torch is imported only once a command runs, so that help is quick."""

import sys
import warnings
from typing import Annotated

import typer

import canter
from canter._errors import MissingExtraError, NonFiniteError, UsageError, WorkerError
from canter.cli import _results, _studies, _training

app = typer.Typer(
    help="Train reinforcement-learning agents.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


# Typer's own --help would import pydantic here, which doubles the time of each command's help.
@app.callback(invoke_without_command=True, add_help_option=False)
def _options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
    help: Annotated[bool, typer.Option("--help", help="Show this message and exit.")] = False,
) -> None:
    if help or version:
        print(context.get_help() if help else canter.__version__)
        raise typer.Exit


_training.register(app)
_studies.register(app)
_results.register(app)


def main(arguments: list[str] | None = None) -> None:
    """A user's mistake gives one line and status 2. Any other error keeps its traceback."""
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            status = app(arguments, prog_name="canter", standalone_mode=False)
        except Exception as error:
            status = _report(error)
    sys.exit(status or 0)


def _report(error: Exception) -> int:
    if isinstance(error, WorkerError) and isinstance(error.original, UsageError | NonFiniteError):
        error = error.original
    if isinstance(error, typer.Abort):
        return 130
    if hasattr(error, "format_message"):  # from parsing the arguments
        message = error.format_message()
        print(message if "\n" in message else f"error: {message}", file=sys.stderr)
        return 2
    if not isinstance(
        error, UsageError | NonFiniteError | MissingExtraError | OSError | MemoryError
    ):
        raise error
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
    print("error:", *f"{error}{notes}".split(), file=sys.stderr)
    return 2


def _show_warning(message: object, *details: object, **more: object) -> None:
    print(f"warning: {message}", file=sys.stderr)
