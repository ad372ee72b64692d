"""The commands that train: `train`, `resume`, and `config` to start from."""

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from canter._errors import UsageError
from canter._trees import Options
from canter.cli._common import Ray, Trust, Workers, import_library, over_seeds, sorted_out, summary
from canter.cli._studies import go_on_with_seeds, go_on_with_study

if TYPE_CHECKING:
    from canter.trainers import Trainer

_ALGORITHMS = (
    "ppo, a2c, reinforce, pqn, dqn, qmix, sac, crossq, tqc, td3, ddpg, redq, bc, td3_bc, iql, cql, "
    "alphazero, grpo, or file.py:Class."
)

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
    workers: Workers = None,
    trust_code: Trust = False,
) -> None:
    """Train an agent, save it, and evaluate it. seeds=0..4 trains one for each, on all cores."""
    algorithm, env, words = sorted_out(algorithm, env, words)
    if file is None and env is None:
        raise UsageError("Missing argument: give ALGO and ENV, as in `train ppo CartPole-v1`")

    import_library()
    from canter import _ranks
    from canter._config.base import Seeds
    from canter._config.text import parse_settings
    from canter._runs import opening, run_folder
    from canter.algorithms._registry import algorithm_named
    from canter.algorithms.base import name_of
    from canter.trainers import Trainer

    kind = None if algorithm is None else algorithm_named(algorithm)
    settings = parse_settings(words)
    if settings.keys() >= {"seed", "seeds"}:
        raise UsageError("give seed or seeds, not both")
    seeds = Seeds(seeds=settings.pop("seeds")).seeds if "seeds" in settings else ()
    if file is None:
        assert kind is not None
        chosen = kind.Config(**settings)
    else:
        opening.refuse_to_repeat(file)
        kind, named, chosen, listed = opening.open_file(file, kind, env, settings, trust_code)
        env = str(named)
        seeds = seeds or (() if "seed" in settings else listed)
    assert env is not None
    _ranks.join()
    with contextlib.ExitStack() as stack:
        with _ranks.together():
            if out is None and not _ranks.rank():
                out = stack.enter_context(run_folder.fresh_folder(name_of(kind), env))
        out = Path(_ranks.first_text(str(out))).expanduser()
        if seeds:
            run_folder.refuse_if_taken(out)
            with Trainer(kind, env, chosen, seed=seeds[0]) as trainer:
                resolved = trainer._settings()
            _train_seeds(resolved, seeds, out, workers)
        else:
            _train(Trainer(kind, env, chosen, out=out), out)


def _train_seeds(
    settings: dict[str, object], seeds: tuple[int, ...], out: Path, workers: int | None
) -> None:
    from canter import _ranks
    from canter._runs import run_folder

    folders = [out / f"seed-{seed}" for seed in seeds]
    # Every folder is there from the start, so that `resume` finds those that have not begun.
    with _ranks.together():
        pairs = () if _ranks.rank() else zip(seeds, folders, strict=True)
        for seed, folder in pairs:
            run_folder.RunFolder.create(folder, settings | {"seed": seed})
    _go_on(out, folders, True, {}, workers, is_new=True)


def resume(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A run, a folder of seeds, or a study.")
    ],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="KEY=VALUE", help="total_frames=N extends the run."),
    ] = None,
    workers: Workers = None,
    ray: Ray = None,
    trust_code: Trust = False,
) -> None:
    """Go on with a run from its newest checkpoint, or finish a study."""
    import_library()
    from canter._config.text import parse_settings
    from canter._runs.run_folder import STUDY, refuse_links, runs_in

    settings = parse_settings(words or [])
    if taken := settings.keys() & {"folder", "trust_code", "progress"}:
        raise UsageError(f'unknown key "{min(taken)}"')
    if not isinstance(settings.get("env", ""), str):
        raise UsageError(f"env cannot be {settings['env']}: it must be a name")
    if ((folder := folder.expanduser()) / STUDY).is_file():
        return go_on_with_study(folder, settings, workers, ray, trust_code)
    if ray is not None:
        raise UsageError("--ray is for a study; a run's own workers follow ray.address")
    runs = runs_in(folder) or [folder]
    if not trust_code:
        refuse_links(run for run in runs if run != folder)
    return _go_on(folder, runs, trust_code, settings, workers)


def config(algorithm: Algorithm = None, env: Env = None, words: Words = None) -> None:
    """Print every setting as commented YAML. With ENV, the defaults fit it."""
    algorithm, env, words = sorted_out(algorithm, env, words)
    if algorithm is None:
        raise UsageError(f"Missing argument ALGO, which is {_ALGORITHMS}")

    import_library()
    from canter._config.text import parse_settings
    from canter._config.writing import as_yaml, commented
    from canter.algorithms._registry import algorithm_named
    from canter.trainers._setup import data_for

    kind = algorithm_named(algorithm)
    chosen = kind.Config(**parse_settings(words))
    head = (
        "# Some defaults depend on the env. Name it to see them, or delete what you do not set.\n"
    )
    if env is not None:
        with contextlib.redirect_stdout(sys.stderr):
            undecided = {key: value for key, value in chosen if value == "auto"}
            chosen = data_for(kind, env, chosen).config._updated(undecided)
        head = ""
    print(head + as_yaml({"algorithm": algorithm, **({"env": env} if env else {})}), end="")
    print(commented(chosen), end="")


def _go_on(
    whole: Path,
    folders: list[Path],
    trust_code: bool,
    settings: Options,
    workers: int | None = None,
    is_new: bool = False,
) -> None:
    from canter import _ranks
    from canter.trainers._progress import say
    from canter.trainers._resuming import resume

    if folders != [whole] and _ranks.join() == 1:
        return go_on_with_seeds(whole, folders, trust_code, settings, workers, is_new)
    scores = []
    for folder in folders:
        trainer = resume(folder, trust_code=trust_code, **settings)
        if trainer.frames < trainer.config.total_frames:
            say(f"training {folder} from frame {trainer.frames:,}")
        else:
            say(f"{folder} has finished; a larger total_frames=N extends it")
        scores.append(_train(trainer, whole))
    return _print(over_seeds(scores)) if len(scores) > 1 else None


def _train(trainer: "Trainer", whole: Path) -> float:
    """`whole` is the run's folder, or the one that holds all its seeds."""
    from canter._runs.opening import resume_command
    from canter.trainers._progress import say

    with trainer:
        try:
            trainer.train()
        except (KeyboardInterrupt, SystemExit):
            if saved := trainer._recorder.checkpoints:
                say(f"stopped; `{resume_command(whole)}` goes on from frame {saved[-1]:,}")
            raise
        _print(
            f"trained for {trainer.frames:,} frames in {trainer.seconds:.1f} s, "
            f"and saved to {trainer.out}"
        )
        with trainer._watching(trainer.config.timeout):
            result = trainer.evaluate()
        _print(summary(result))
    return result.mean_return


def _print(text: str) -> None:
    from canter import _ranks

    if not _ranks.rank():
        print(text, flush=True)
