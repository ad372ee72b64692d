"""The commands that read a finished run: eval, collect, export and plot."""

import contextlib
import dataclasses
import json
import re
import statistics
import sys
from pathlib import Path
from typing import Annotated

import typer

from canter._errors import UsageError
from canter.cli._common import Trust, import_library, over_seeds, summary

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A run's folder.")]
Seed = Annotated[
    int | None, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Of the episodes.")
]
Best = Annotated[bool, typer.Option("--best", help="Take the best policy, not the latest.")]


def register(app: typer.Typer) -> None:
    app.command("eval")(evaluate_run)
    app.command()(collect)
    app.command()(export)
    app.command()(plot)


def evaluate_run(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run, or a folder of seeds.")],
    episodes: Annotated[
        int, typer.Option(min=1, max=1_000_000, metavar="N", help="Episodes to play.")
    ] = 10,
    seed: Seed = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
    video: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Film the first episode, as .mp4 or .gif.")
    ] = None,
    best: Best = False,
    trust_code: Trust = False,
) -> None:
    """Evaluate a trained policy."""
    import_library()
    import torch

    from canter._runs.run_folder import runs_in
    from canter._sources.evaluation import evaluate, evaluation_env, evaluation_seed
    from canter.deploy._filming import film
    from canter.deploy._loading import open_run
    from canter.envs.libs._adapter import allow_headless

    runs = runs_in(folder := folder.expanduser()) or [folder]
    if video is not None:
        if runs != [folder]:
            raise UsageError(f"a video shows one run: choose one of the seeds, such as {runs[0]}")
        allow_headless()  # before a simulator is imported
    results = {}
    with contextlib.redirect_stdout(sys.stderr):  # an env's prints must not spoil the JSON
        for run in runs:
            policy, source, config = open_run(run, None, best, trust_code)
            torch.set_num_threads(min(config._torch_threads, torch.get_num_threads()))
            own = evaluation_seed(config.seed) if seed is None else seed
            if video is not None:
                film(policy, source, own, video.expanduser())
                print(f"wrote {video}")
            with source.freeze(evaluation_env(source, episodes)) as env:
                results[run.name] = evaluate(policy, env, episodes, seed=own)
    fields = {name: dataclasses.asdict(result) for name, result in results.items()}
    scores = [result.mean_return for result in results.values()]
    if runs == [folder]:
        print(json.dumps(fields[folder.name]) if as_json else summary(results[folder.name]))
    elif as_json:
        print(json.dumps({"mean_return": statistics.fmean(scores), "runs": fields}))
    else:
        print(
            *(f"{name}: {summary(own)}" for name, own in results.items()),
            over_seeds(scores),
            sep="\n",
        )


def collect(
    folder: Folder,
    episodes: Annotated[
        int, typer.Option(min=1, max=1_000_000, metavar="N", help="Episodes to write.")
    ] = 100,
    dataset: Annotated[
        str | None, typer.Option(metavar="ID", help="A new one. [default: canter/DIR-v0]")
    ] = None,
    seed: Seed = None,
    explore: Annotated[
        bool, typer.Option("--explore", help="Let a stochastic policy draw its actions.")
    ] = False,
    best: Best = False,
    trust_code: Trust = False,
) -> None:
    """Write a trained policy's episodes as a Minari dataset."""
    import_library()
    from canter.deploy._collecting import collect_dataset

    name = re.sub(r"[^-\w]", "_", folder.expanduser().resolve().name, flags=re.ASCII)
    dataset = dataset or f"canter/{name}-v0"
    result = collect_dataset(
        folder, dataset, episodes, seed=seed, explore=explore, best=best, trust_code=trust_code
    )
    print(summary(result))
    print(f"wrote {sum(result.lengths):,} frames; train on them with dataset={dataset}")


def export(
    folder: Folder,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Ends in .onnx or .pt2.")],
    best: Best = False,
    trust_code: Trust = False,
) -> None:
    """Write a trained policy as a file that runs without canter."""
    import_library()
    from canter.deploy._exporting import export_policy

    description = export_policy(folder, file, best=best, trust_code=trust_code)
    print(f"wrote {file}")
    for side in ("input", "output"):
        for name, array in description[f"{side}s"].items():
            shape = ", ".join(map(str, ["batch", *array["shape"]]))
            after = description["state"].get(name)
            state = f": zeros at the start of an episode, and then {after}" if after else ""
            print(f"  {side:6}  {name}  {array['dtype']} [{shape}]{state}")


def plot(
    folders: Annotated[
        list[Path], typer.Argument(metavar="DIR", help="Runs, or folders that hold runs.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="Ends in .png, .svg or .pdf.")] = Path(
        "curves.png"
    ),
    metric: Annotated[
        str | None, typer.Option(metavar="NAME", help="A column of metrics.csv. [default: return]")
    ] = None,
    against: Annotated[
        str, typer.Option(metavar="NAME", help="The column along the bottom, such as seconds.")
    ] = "frames",
) -> None:
    """Draw learning curves, with a confidence band across seeds."""
    import_library()
    from canter._runs.curves import read_curves
    from canter.experiments._plots import draw

    curves, metric = read_curves(folders, against, metric)
    draw(curves, against, metric, out.expanduser())
    print(f"wrote {out}")
