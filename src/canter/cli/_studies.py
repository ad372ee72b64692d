"""The commands for many runs: `sweep` and `report`."""

import contextlib
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from canter._errors import UsageError, score_text
from canter._trees import Options
from canter.cli._common import Ray, Trust, Workers, import_library, over_seeds, sorted_out

if TYPE_CHECKING:
    from canter.experiments import Result


def register(app: typer.Typer) -> None:
    for command in (sweep, report):
        app.command()(command)


def sweep(
    algorithms: Annotated[
        str | None, typer.Argument(metavar="ALGOS", help="As in ppo,sac.")
    ] = None,
    envs: Annotated[
        str | None, typer.Argument(metavar="ENVS", help="As in CartPole-v1,Acrobot-v1.")
    ] = None,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="seeds=0..9, and settings for every trial."),
    ] = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KEY=A,B", help="Values to try, each with those of other --grid keys."
        ),
    ] = None,
    search: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=RANGE", help="log(A,B), uniform(A,B), int(A,B) or choice(A,B)."),
    ] = None,
    trials: Annotated[
        int | None,
        typer.Option(
            min=1, metavar="N", help="Settings to search, by default in ALGO's own space."
        ),
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--config", metavar="FILE", help="The study, as YAML.")
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR", help="A new folder, or a study to add to. By default in runs/."
        ),
    ] = None,
    workers: Workers = None,
    ray: Ray = None,
    trust_code: Trust = False,
) -> None:
    """Train algorithms on envs, over seeds and a grid or a search, on all cores."""
    algorithms, envs, words = sorted_out(algorithms, envs, words)
    import_library()
    from canter import experiments
    from canter._config.text import parse_settings
    from canter._runs.run_folder import fresh_folder

    settings = parse_settings(words)
    if taken := settings.keys() & {
        *(experiments.sweep.__kwdefaults__ or ()),
        "out",
        "algorithms",
        "envs",
    } - {"seeds"}:
        raise UsageError(f'unknown key "{min(taken)}"; `canter sweep --help` lists the options')
    lists = parse_settings(
        [f"{key}=[{values}]" for key, values in _pairs(grid, "--grid lr=1e-3,3e-4")]
    )
    options: dict[str, Any] = {"grid": lists, "trials": trials, "config": file, "workers": workers}
    options |= {"search": dict(_pairs(search, "--search 'lr=log(1e-5,1e-2)'")), "ray": ray}
    with contextlib.ExitStack() as stack:
        out = out or stack.enter_context(fresh_folder("study", envs or "of-a-file"))
        with _telling_how_to_go_on(out):
            results = experiments.sweep(
                algorithms, envs, out=out, trust_code=trust_code, **options, **settings
            )
        _conclude(out, results)


def _pairs(words: list[str] | None, example: str) -> list[tuple[str, str]]:
    pairs = [word.partition("=")[::2] for word in words or ()]
    if not all(key and value for key, value in pairs) or len(dict(pairs)) < len(pairs):
        raise UsageError(f"give each key once, with its values, as in {example}")
    return pairs


def go_on_with_study(
    folder: Path, settings: Options, workers: int | None, ray: str | None, trust_code: bool
) -> None:
    from canter.experiments import sweep

    seeds = settings.pop("seeds", None)
    if settings:
        raise UsageError(
            f"a study's settings are fixed, and only seeds can be added here: not {min(settings)}"
        )
    with _telling_how_to_go_on(folder):
        results = sweep(out=folder, seeds=seeds, workers=workers, ray=ray, trust_code=trust_code)
    _conclude(folder, results)


def go_on_with_seeds(
    whole: Path,
    runs: list[Path],
    trust_code: bool,
    settings: Options,
    workers: int | None,
    is_new: bool,
) -> None:
    from canter._runs.trust import printable
    from canter.experiments._study import run_seeds

    with _telling_how_to_go_on(whole):
        results = run_seeds(runs, settings, trust_code, workers, is_new)
    for run, own in zip(runs, results, strict=True):
        what = (
            f"{own.state}: {own.message}"
            if own.score is None
            else f"mean return {score_text(own.score)}"
        )
        print(printable(f"{run}: {what}"))
    failed = sum(own.failed for own in results)
    if scores := [own.score for own in results if own.score is not None]:
        print(over_seeds(scores) + f"; without the {failed} that failed" * bool(failed))
    if failed:
        raise typer.Exit(1)


@contextlib.contextmanager
def _telling_how_to_go_on(folder: Path) -> Iterator[None]:
    from canter._runs.opening import resume_command

    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if any(folder.expanduser().glob("**/*.yaml")):
            print(f"stopped; `{resume_command(folder)}` goes on with it", file=sys.stderr)
        raise


def _conclude(folder: Path, results: Sequence["Result"]) -> None:
    from canter import experiments
    from canter._config.text import read_settings
    from canter._runs.trust import may_name_code

    experiments.report(folder).show()
    for file in sorted(folder.glob("*-best.yaml")):
        flag = " --trust-code" * may_name_code(read_settings(file).values)
        print(f"`canter train --config {shlex.quote(str(file))}{flag}` trains the best setting")
    print(f"`canter report {shlex.quote(str(folder))} --out report.html` has the curves")
    if any(result.state == "crashed" for result in results):
        raise typer.Exit(1)


def report(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR", help="Studies, runs, or folders that hold runs.")
    ],
    out: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Ends in .html, .md, .tex, .csv, .pdf, .png or .svg."),
    ] = None,
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="A column of metrics.csv. [default: return]")
    ] = None,
    against: Annotated[
        str, typer.Option(metavar="NAME", help="The column along the bottom, such as seconds.")
    ] = "frames",
) -> None:
    """Compare runs: final scores with intervals, which setting beats which, and curves."""
    import_library()
    from canter import experiments

    experiments.report(folders, out=out or (), metric=metric, against=against).show()
    for file in out or ():
        print(f"wrote {file}")
