"""Running a study, or the seeds of one run, and going on with either."""

import contextlib
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from canter import _ranks
from canter._config.user_code import UNNAMED, Reference
from canter._errors import UsageError, WorkerError
from canter._runs import run_folder, trust
from canter._runs.run_folder import STUDY, RunFolder
from canter._trees import Options
from canter._workers.cluster import checked_address
from canter.experiments._cells import Maker
from canter.experiments._plan import SEEDS, Plan, nested, short
from canter.experiments._progress import Progress
from canter.experiments._running import Needs, Runner, lanes
from canter.experiments._search import Range
from canter.experiments._trial import Result, Trial, result_of
from canter.trainers import resume
from canter.trainers._setup import Place


def sweep(
    algorithms: object = None,
    envs: object = None,
    *,
    out: Place,
    seeds: Sequence[int] | str | None = None,
    grid: Mapping[str, Sequence[object]] | None = None,
    search: Mapping[str, str] | None = None,
    trials: int | None = None,
    config: Place | None = None,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = True,
    trust_code: bool = False,
    **settings: object,
) -> list[Result]:
    """Train each algorithm on each env, for each point of a grid and each seed, on all cores.

    Called again with the same `out`, it finishes that study, and adds what is new to it.

    Args:
        algorithms: names or classes, in a list or alone.
        envs: likewise, whatever a `Trainer` takes for one.
        seeds: by default 0 to 4. After a search, they confirm the best setting.
        grid: the values of some keys, as in `{"lr": [1e-3, 3e-4], "replay.n_steps": [1, 3]}`.
        search: the ranges of some keys, as in `{"lr": "log(1e-5,1e-2)"}`.
        trials: how many settings to search. Without `search`, the algorithm's own space applies.
        config: a YAML file with those arguments, and the others under `settings`.
        workers: trials at once. By default as many as the cores and the memory allow.
        ray: the address of a Ray cluster to run the trials on.

    >>> import tempfile
    >>> from canter.experiments import sweep
    >>> with tempfile.TemporaryDirectory() as out:
    ...     results = sweep("ppo", "CartPole-v1", seeds=[0], grid={"lr": [1e-3, 1e-2]}, out=out,
    ...                     total_frames=512, workers=1, progress=False)
    >>> [(result.folder.parent.name, result.state) for result in results]
    [('ppo-CartPole-v1-lr=0.001', 'finished'), ('ppo-CartPole-v1-lr=0.01', 'finished')]
    """
    if _ranks.join() > 1:
        raise UsageError("a study starts its own processes, so not under torchrun")
    given = {"algorithms": algorithms, "envs": envs, "seeds": seeds, "settings": settings}
    plan = Plan.of(given | {"grid": grid, "search": search, "trials": trials})
    folder, ray = Path(out).expanduser().absolute(), ray and checked_address(ray)
    if config is not None:
        saved = Plan.read(file := Path(config).expanduser())
        if file.name == STUDY and not trust_code:
            _refuse_code(file, saved, plan)
        plan = plan.over(saved)
    if is_new := not (folder / STUDY).exists():
        run_folder.refuse_if_taken(folder)
    else:
        saved = Plan.read(folder / STUDY)
        if not trust_code:
            _refuse_code(folder, saved, plan)
        plan = plan.added_to(saved)
    plan.seeds = plan.seeds or list(SEEDS)
    for value in (*plan.algorithms, *plan.envs, *(x for own in plan.grid.values() for x in own)):
        if isinstance(value, str) and value.startswith(UNNAMED):
            raise UsageError(f"{short(value)} was passed from Python: call sweep with it again")
    makers = []
    for cell in plan.cells():
        with _naming(cell.name):
            makers.append(Maker(cell, plan, folder, trust_code, ray is not None))
    needs = [maker.needs for maker in makers]
    count = min(lanes(needs, workers, ray), len(makers) * (len(plan.seeds) + plan.trials))
    folder.mkdir(parents=True, exist_ok=True)
    if not trust_code:
        run_folder.refuse_links([folder / ".lock"])
    with RunFolder(folder).locked():
        if (folder / STUDY).exists() == is_new:
            raise UsageError(f"another process has just started a study in {out}")
        plan.write(folder)
        study = _Study(makers, plan, count, progress)
        runner = Runner(study.due, study.progress)
        runner.run(count, ray, max(needs, key=lambda own: own.cores))
        results = sorted(study.progress.results.values(), key=lambda own: study.order[own.folder])
        if is_new and _is_false_start(results):
            for path in folder.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            raise _first_error(runner)
    return results


def resume_study(
    folder: Place,
    *,
    workers: int | None = None,
    ray: str | None = None,
    progress: bool = True,
    trust_code: bool = False,
) -> list[Result]:
    """Finish a study. Trials that crashed are tried again, and no finished one is.

    >>> import tempfile
    >>> from canter.experiments import resume_study, sweep
    >>> with tempfile.TemporaryDirectory() as out:
    ...     first = sweep("ppo", "CartPole-v1", seeds=[0], total_frames=512, out=out)
    ...     resume_study(out) == first
    True
    """
    if not (Path(folder).expanduser() / STUDY).is_file():
        raise UsageError(f"{folder} is no study: it has no {STUDY}")
    return sweep(out=folder, workers=workers, ray=ray, progress=progress, trust_code=trust_code)


def run_seeds(
    folders: Sequence[Path], changes: Options, trust_code: bool, workers: int | None, is_new: bool
) -> list[Result]:
    """Train runs that are there already. `changes` are as for `resume`."""
    with resume(folders[0], trust_code=trust_code, progress=False, **changes) as trainer:
        needs, total = Needs.of(trainer), trainer.config.total_frames
    progress, group = Progress(True), folders[0].absolute().parent.name
    progress.planned[group] = len(folders)
    waiting: list[Trial] = []
    for folder in map(Path.absolute, folders):
        if changes or (result := result_of(folder)).state != "finished":
            waiting.append(Trial(folder, group, total, trust_code, changes, must_open=True))
        else:
            progress.add(group, result)
    count, rounds = min(lanes([needs], workers, None), len(waiting)), iter([waiting])
    runner = Runner(lambda: next(rounds, []), progress)
    runner.run(count, None, needs)
    results = [progress.results[folder.absolute()] for folder in folders]
    if is_new and _is_false_start(results):
        for run in map(RunFolder, folders):
            with run.locked():
                run.discard()
            run_folder.remove_if_empty(run.path)
        raise _first_error(runner)
    return results


class _Study:
    """Each cell gives its trials in rounds, the next when the last has ended."""

    def __init__(self, makers: Sequence[Maker], plan: Plan, at_once: int, show: bool) -> None:
        self.progress = Progress(show)
        self.order: dict[Path, int] = {}
        self._rounds: dict[Maker, Iterator[Sequence[Trial]]] = {}
        self._open: dict[Maker, list[Path]] = {}
        for maker in makers:
            cell, self._open[maker] = maker.cell, []
            self.progress.planned[cell.name] = len(plan.seeds)
            if plan.trials:
                self.progress.planned[f"{cell.name} search"] = plan.trials
                self.progress.planned[f"{cell.name} tuned"] = len(plan.seeds)
                self._rounds[maker] = maker.search(-(-at_once // len(makers)))
            else:
                self._rounds[maker] = iter([list(maker.seeds(cell.name, cell.label, {}))])

    def due(self) -> list[Trial]:
        """The first seeds of all cells come first, so that an early report has every setting."""
        found: list[tuple[int, Trial]] = []
        for maker, rounds in list(self._rounds.items()):
            while all(folder in self.progress.results for folder in self._open[maker]):
                if (trials := next(rounds, None)) is None:
                    del self._rounds[maker]
                    break
                self._open[maker] = [trial.folder for trial in trials]
                for index, trial in enumerate(trials):
                    self.order[trial.folder] = len(self.order)
                    self.progress.envs[trial.group] = short(maker.cell.env)
                    if trial.is_due:
                        found.append((index, trial))
                    else:
                        self.progress.add(trial.group, result_of(trial.folder))
                if not maker.space:
                    del self._rounds[maker]
                    break
        return [trial for _, trial in sorted(found, key=lambda pair: pair[0])]


@contextlib.contextmanager
def _naming(cell: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        error.add_note(
            "a sweep's values go behind --grid" if "no commas" in str(error) else f"in {cell}"
        )
        raise


def _refuse_code(source: Path, saved: Plan, given: Plan) -> None:
    """Of the code that a study's own file names, only what the caller names too is trusted."""
    own = given.saved()
    names = [
        x for x in (*saved.algorithms, *saved.envs) if x not in own["algorithms"] + own["envs"]
    ]
    trust.refuse_code(source, names, [])
    points: list[Options] = [{} if given.settings else saved.settings]
    for key, values in saved.grid.items():
        points += [nested({key: x}) for x in values if x not in own["grid"].get(key, ())]
    for key, text in saved.search.items() if not given.search else ():
        points += [nested({key: x}) for x in Range.of(key, text).values]
    for point in points:
        trust.refuse_code(
            source, [], [(path, _as_code(path, x)) for path, x in trust.single_values(point)]
        )


def _as_code(path: tuple[str, ...], value: object) -> object:
    """No config has been made of it yet, so any text in the form of a reference counts as one."""
    if isinstance(value, str) and not path[0].endswith("kwargs"):
        with contextlib.suppress(UsageError):
            return Reference(value)
    return value


def _is_false_start(results: Sequence[Result]) -> bool:
    """Whether all crashed in their first batch. The corrected command can then have the folder."""
    return all(own.state == "crashed" and RunFolder(own.folder).is_blank() for own in results)


def _first_error(runner: Runner) -> Exception:
    error, failure = runner.first_failure
    if error is not None and (error.__traceback__ or isinstance(error, UsageError)):
        return error
    return WorkerError(f"every trial crashed at its start, the first with:\n{failure}")
