"""One trial: a run's folder, which is trained to its end and evaluated, wherever that happens."""

import dataclasses
import math
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any, Literal

from canter._errors import NonFiniteError
from canter._runs import outcomes
from canter._trees import Options
from canter._workers.serve import portable
from canter.trainers import Trainer, resume

Files = dict[str, bytes | None]  # by their paths in a folder. None stands for a folder
_STRETCH = 600.0  # seconds after which a trial on another machine sends its folder home


@dataclasses.dataclass(frozen=True)
class Trial:
    folder: Path
    group: str  # the name that it shares with its other seeds
    total_frames: int
    trust_code: bool = False
    arguments: Options = dataclasses.field(default_factory=dict)  # for `resume`
    floors: tuple[float, ...] = ()  # it is pruned if its best evaluation so far is below these
    is_due: bool = True  # if not, it has ended before
    must_open: bool = False  # whether a run that cannot be opened is the caller's mistake


@dataclasses.dataclass(frozen=True)
class Result:
    """What became of one trial. `score` is the mean return of its final evaluation.

    >>> from pathlib import Path
    >>> from canter.experiments import Result
    >>> Result(Path("runs/study/ppo-CartPole-v1/seed-0"), "finished", 500.0).score
    500.0
    """

    folder: Path
    state: Literal["finished", "unfinished", "crashed", "diverged", "pruned"]
    score: float | None = None
    message: str = ""

    @property
    def failed(self) -> bool:
        """Whether it crashed or diverged."""
        return self.state in ("crashed", "diverged")


def result_of(folder: Path) -> Result:
    if failure := outcomes.failure_of(folder):
        return Result(folder, failure.cause, None, failure.message)
    if evaluation := outcomes.evaluation_of(folder):
        if not math.isfinite(evaluation.mean_return):
            return Result(folder, "diverged", None, "its final evaluation is not finite")
        return Result(folder, "finished", evaluation.mean_return)
    return Result(folder, "unfinished")


def train(trial: Trial, until: float | None = None) -> Exception | None:
    """Leaves the outcome in its folder, and returns any error. It pauses at the time `until`."""
    trainer = None
    try:
        options = {"trust_code": trial.trust_code, "progress": False}
        with (trainer := resume(trial.folder, **options, **trial.arguments)):  # type: ignore[arg-type]
            if trial.floors or until:
                trainer.add_hook("update", lambda own: _stop_if_due(own, trial, until))
            if not _is_beaten(trainer, trial):
                trainer.train()
            if trainer.frames >= trainer.config.total_frames:
                with trainer._watching(trainer.config.timeout):
                    trainer.evaluate()
            elif _is_beaten(trainer, trial):
                why = f"below the median of earlier trials at frame {trainer.frames:,}"
                outcomes.save(trial.folder, outcomes.Failure("pruned", why))
    except Exception as error:
        if trainer is None and trial.must_open:
            raise
        record_failure(trial.folder, error)
        return error
    return None


def record_failure(folder: Path, error: Exception) -> None:
    cause = getattr(error, "original", None) or error
    message = f"{type(cause).__name__}: {str(cause).strip().partition(chr(10))[0]:.300}"
    text = "".join(traceback.format_exception(error))
    kind: Any = "diverged" if isinstance(cause, NonFiniteError) else "crashed"
    outcomes.save(folder, outcomes.Failure(kind, message, text))


def _is_beaten(trainer: Trainer, trial: Trial) -> bool:
    config, best = trainer.config, trainer._recorder.best.score
    if best is None or not trial.floors or trainer.frames >= config.total_frames:
        return False
    stage = trainer.frames // max(config.eval_every, trainer.collector.frames_per_batch)
    return stage <= len(trial.floors) and best < trial.floors[stage - 1]


def _stop_if_due(trainer: Trainer, trial: Trial, until: float | None) -> None:
    if _is_beaten(trainer, trial) or (until is not None and time.monotonic() > until):
        trainer.stop()


def files_in(folder: Path) -> Files:
    found = (path for path in folder.rglob("*") if not path.is_symlink())
    return {str(x.relative_to(folder)): None if x.is_dir() else x.read_bytes() for x in found}


def write_files(files: Files, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    for name, content in sorted(files.items()):
        (folder / name).mkdir() if content is None else (folder / name).write_bytes(content)


class Server:
    """What a worker holds. It imports torch once, and keeps the machine code of its trials."""

    def __init__(self, host: Any) -> None:
        pass

    def train(self, trial: Trial) -> Exception | None:
        error = train(trial)
        return error and portable(error)

    def train_copy(self, trial: Trial, files: Files) -> Files:
        """On a machine that does not see the folder. Returns what has become of it."""
        with tempfile.TemporaryDirectory() as home:
            write_files(files, folder := Path(home, "run"))
            train(dataclasses.replace(trial, folder=folder), time.monotonic() + _STRETCH)
            return files_in(folder)

    def close(self) -> None:
        pass
