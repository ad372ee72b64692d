"""The `canter` command. Torch is imported only once a command runs, so that help is quick."""

import json
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import canter
from canter._errors import MissingExtraError, NonFiniteError, UsageError, WorkerError
from canter.cli import _training

app = typer.Typer(
    help="Train reinforcement-learning agents.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback(invoke_without_command=True)
def _options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    if version:
        print(canter.__version__)
        raise typer.Exit


_training.register(app)


@app.command("eval")
def evaluate_run(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")],
    episodes: Annotated[
        int, typer.Option(min=1, max=1_000_000, metavar="N", help="Episodes to play.")
    ] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    best: Annotated[
        bool, typer.Option("--best", help="Take the best policy, not the latest.")
    ] = False,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help="Import the env's code that the run names.")
    ] = False,
) -> None:
    """Evaluate a trained policy."""
    import contextlib
    import dataclasses

    import torch

    from canter.trainers.evaluation import evaluate, evaluation_env
    from canter.trainers.loading import open_run
    from canter.trainers.recipe import evaluation_seed

    with contextlib.redirect_stdout(sys.stderr):  # an env's prints must not spoil the JSON
        policy, source, config = open_run(folder, None, best, trust_code)
        torch.set_num_threads(min(config.num_threads, torch.get_num_threads()))
        with evaluation_env(source, episodes) as env:
            result = evaluate(policy, env, episodes, seed=evaluation_seed(config))
    print(json.dumps(dataclasses.asdict(result)) if as_json else _summary(result))


def _summary(result: Any) -> str:
    low, high, count = min(result.returns), max(result.returns), len(result.returns)
    return (
        f"mean return {result.mean_return:.1f} over {count} episodes, from {low:.1f} to {high:.1f}"
    )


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
    if not isinstance(error, UsageError | NonFiniteError | MissingExtraError | OSError):
        raise error
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
    print("error:", *f"{error}{notes}".split(), file=sys.stderr)
    return 2


def _show_warning(message: Any, *details: Any, **more: Any) -> None:
    print(f"warning: {message}", file=sys.stderr)
