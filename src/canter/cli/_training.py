"""The commands that train: `train`, `resume`, and `config` to start from."""

import contextlib
import statistics
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from canter._errors import UsageError, score_text
from canter.cli._common import Trust, import_library, summary

_ALGORITHMS = "ppo, a2c, reinforce, dqn, ddpg, td3, sac, redq, iql, cql, alphazero or grpo."

Algorithm = Annotated[str | None, typer.Argument(metavar="ALGO", help=_ALGORITHMS)]
Env = Annotated[
    str | None, typer.Argument(metavar="ENV", help="A Gymnasium id, or my_env.py:MyEnv.")
]
Words = Annotated[
    list[str] | None,
    typer.Argument(metavar="KEY=VALUE", help="Such as seed=1 total_frames=1e6 lr=3e-4."),
]


def register(app: typer.Typer) -> None:
    for command in (train, resume, config):
        app.command()(command)


def train(
    algorithm: Algorithm = None,
    env: Env = None,
    words: Words = None,
    file: Annotated[
        Path | None,
        typer.Option("--config", metavar="FILE", help="YAML or JSON. It may name ALGO and ENV."),
    ] = None,
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A new folder for the run. By default, under runs/."),
    ] = None,
    trust_code: Trust = False,
) -> None:
    """Train an agent, save it, and evaluate it. seeds=[0,1,2] trains one for each."""
    algorithm, env, words = _sorted_out(algorithm, env, words)
    if file is None and env is None:
        raise UsageError("Missing argument: give ALGO and ENV, as in `train ppo CartPole-v1`")

    import_library()
    from canter import _ranks
    from canter.trainers._config.base import Seeds
    from canter.trainers._config.text import parse_settings
    from canter.trainers._recipes.registry import recipe_named
    from canter.trainers._runs import run_folder

    recipe: Any = algorithm and recipe_named(algorithm)
    settings = parse_settings(words)
    if settings.keys() >= {"seed", "seeds"}:
        raise UsageError("give seed or seeds, not both")
    seeds = Seeds(seeds=settings.pop("seeds")).seeds if "seeds" in settings else ()
    source: Any = env
    if file is None:
        chosen = recipe._config_class(**settings)
    else:
        run_folder.refuse_to_repeat(file)
        recipe, source, chosen, listed = run_folder.open_file(
            file, recipe, env, settings, trust_code
        )
        seeds = seeds or (() if "seed" in settings else listed)
    _ranks.join()
    with contextlib.ExitStack() as stack:
        with _ranks.together():
            if out is None and not _ranks.rank():
                out = stack.enter_context(run_folder.fresh_folder(recipe._algorithm, source))
        out = Path(_ranks.first_text(str(out))).expanduser()
        if seeds:
            _train_seeds(recipe, source, chosen, seeds, out)
        else:
            _train(recipe(source, chosen, out=out), out)


def _train_seeds(recipe: Any, env: str, chosen: Any, seeds: tuple[int, ...], out: Path) -> None:
    from canter import _ranks
    from canter.trainers._runs import run_folder

    run_folder.refuse_if_taken(out)
    folders = [out / f"seed-{seed}" for seed in seeds]
    with recipe(env, chosen, seed=seeds[0]) as trainer:
        settled = trainer._settings()
    # Every folder is there from the start, so that `resume` finds those that have not begun.
    with _ranks.together():
        pairs = () if _ranks.rank() else zip(seeds, folders, strict=True)
        runs = [
            run_folder.RunFolder.create(folder, settled | {"seed": seed}) for seed, folder in pairs
        ]
    try:
        _go_on(out, folders, True, {})
    except Exception:
        if all(run.is_blank() for run in runs):  # the corrected command can have the same folder
            for run in runs:
                with run.locked():
                    run.discard()
                run_folder.remove_if_empty(run.path)
        raise


def resume(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run, or a folder of seeds.")],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="total_frames=N extends the run."),
    ] = None,
    trust_code: Trust = False,
) -> None:
    """Go on with a run from its newest checkpoint."""
    import_library()
    from canter.trainers._config.text import parse_settings
    from canter.trainers._runs.run_folder import refuse_links, runs_in

    settings = parse_settings(words or [])
    if taken := settings.keys() & {"folder", "trust_code", "progress"}:
        raise UsageError(f'unknown key "{min(taken)}"')
    if not isinstance(settings.get("env", ""), str):
        raise UsageError(f"env cannot be {settings['env']}: it must be a name")
    runs = runs_in(folder := folder.expanduser()) or [folder]
    if not trust_code:
        refuse_links(run for run in runs if run != folder)
    _go_on(folder, runs, trust_code, settings)


def config(algorithm: Algorithm = None, env: Env = None, words: Words = None) -> None:
    """Print every setting as commented YAML. With ENV, the defaults fit it."""
    algorithm, env, words = _sorted_out(algorithm, env, words)
    if algorithm is None:
        raise UsageError(f"Missing argument ALGO, which is {_ALGORITHMS}")

    import_library()
    from canter.trainers._config.text import as_yaml, commented, parse_settings
    from canter.trainers._recipes.registry import recipe_named

    recipe = recipe_named(algorithm)
    chosen = recipe._config_class(**parse_settings(words))
    head = (
        "# Some defaults depend on the env. Name it to see them, or delete what you do not set.\n"
    )
    if env is not None:
        source = recipe._open_source(env, chosen)
        with contextlib.redirect_stdout(sys.stderr), source.sample() as sample:
            undecided = {key: value for key, value in chosen if value == "auto"}
            chosen = recipe._settle(chosen, sample)._updated(undecided)
        head = ""
    print(head + as_yaml({"algorithm": algorithm, **({"env": env} if env else {})}), end="")
    print(commented(chosen), end="")


def _sorted_out(
    algorithm: str | None, env: str | None, words: list[str] | None
) -> tuple[str | None, str | None, list[str]]:
    """ALGO and ENV may be left out, and the parser then takes settings for them."""
    rest = [word for word in (algorithm, env, *(words or ())) if word is not None]
    names: list[str | None] = []
    for _ in range(2):
        is_name = rest and not ("=" in rest[0] and "/" not in rest[0].partition("=")[0])
        names.append(rest.pop(0) if is_name else None)
    return names[0], names[1], rest


def _go_on(whole: Path, folders: list[Path], trust_code: bool, settings: dict[str, Any]) -> None:
    from canter.trainers._runs.progress import say
    from canter.trainers._runs.resuming import resume

    scores = []
    for folder in folders:
        trainer = resume(folder, trust_code=trust_code, **settings)
        if trainer.frames < trainer.config.total_frames:
            say(f"training {folder} from frame {trainer.frames:,}")
        else:
            say(f"{folder} has finished; a larger total_frames=N extends it")
        scores.append(_train(trainer, whole))
    if len(scores) > 1:
        mean, deviation = statistics.fmean(scores), statistics.stdev(scores)
        _print(
            f"mean return {score_text(mean)} over {len(scores)} seeds, "
            f"with deviation {score_text(deviation)}"
        )


def _train(trainer: Any, whole: Path) -> float:
    """`whole` is the run's folder, or the one that holds all its seeds."""
    from canter.trainers._runs.progress import say
    from canter.trainers._runs.run_folder import resume_command
    from canter.trainers._runs.watchdog import watching

    with trainer:
        try:
            trainer.train()
        except (KeyboardInterrupt, SystemExit):
            if saved := trainer._checkpoints:
                say(f"stopped; `{resume_command(whole)}` goes on from frame {saved[-1]:,}")
            raise
        _print(
            f"trained for {trainer.frames:,} frames in {trainer.seconds:.1f} s, "
            f"and saved to {trainer.out}"
        )
        with watching(trainer, trainer.config.timeout):
            result = trainer.evaluate()
        _print(summary(result))
    return result.mean_return


def _print(text: str) -> None:
    from canter import _ranks

    if not _ranks.rank():
        print(text, flush=True)
