"""Going on with a run from its folder."""

import contextlib
import os
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any

from canter import _ranks
from canter._config.base import merged, plain
from canter._config.user_code import UNNAMED, load, reference_of
from canter._errors import UsageError
from canter._runs import migration, run_folder, trust
from canter._runs.checkpoints import machine, warn_if_moved
from canter._runs.init_from import skipped
from canter._runs.opening import open_config
from canter._sources.env_source import Env
from canter._trees import GivenOptions, Saved
from canter.algorithms._configs import AlgorithmConfig
from canter.algorithms._state import optimizers_in
from canter.algorithms.base import Algorithm, name_of
from canter.trainers import _hooks, _subclasses
from canter.trainers._named import TRAINERS
from canter.trainers._trainer import Trainer


def resume(
    folder: str | os.PathLike[str],
    *,
    env: Env | None = None,
    algorithm: str | type[Algorithm] | None = None,
    trainer: str | type[Trainer] | None = None,
    trust_code: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Trainer:
    """The trainer of a run, as it was at its newest whole checkpoint. Call `train` to go on.

    A larger `total_frames` extends the run, and stretches its schedules. If the run names the
    user's own code, pass the objects again under their keys, or allow their import with
    `trust_code`. That holds for your own `algorithm` too, and for a subclass of the `trainer`. Add
    hooks again: `train` refuses to go on without one that changed what was learned, unless you
    give `hooks=[]`.

    >>> import tempfile
    >>> from canter.trainers import PPOTrainer, resume
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = PPOTrainer("CartPole-v1", total_frames=1024, out=folder, progress=False).train()
    ...     with resume(folder, total_frames=2048, progress=False) as trainer:
    ...         trainer.frames, trainer.train()["frames"]
    (1024, 2048)
    """
    path = Path(folder).expanduser()
    changes = {key: settings.pop(key) for key in run_folder.CHANGEABLE if key in settings}
    saved = run_folder.read_config(path).values
    needed = _hooks.changers_in(settings.pop("hooks", saved.get("hooks", [])))
    arguments = saved.get("trainer_kwargs", {}), settings.pop("trainer_kwargs", {})
    if fixed := [key for key in settings if not trust.may_name_code(saved.get(key))]:
        raise _unchangeable(fixed[0], saved)
    if "ray" in changes and "ray" in saved:  # an address that the caller gives needs no trust
        settings["ray"] = changes["ray"]
    run = run_folder.RunFolder(path)
    if not trust_code:
        run_folder.refuse_links(run.entered())
    _ranks.join()
    with run.locked():
        kind, env, config = open_config(
            path, trust_code=trust_code, env=env, algorithm=algorithm, **settings
        )
        subclass = _trainer_class(path, saved.get("trainer"), trainer, kind, trust_code)
        named, total, config = saved["env"], config.total_frames, config._updated(changes)
        if isinstance(config, AlgorithmConfig):
            if named and not trust.may_name_code(named) and reference_of(env) != named:
                raise _unchangeable("env", saved)
            frames = config.schedule.frames
            is_extended = config.total_frames > total and "schedule" not in changes
            if is_extended and frames and migration.was_frozen(frames, run.checkpoints.states()):
                config = config._updated({"schedule": {"frames": None}})
        with skipped() if any(run.checkpoints.frames()) else contextlib.nullcontext():
            resumed = _subclasses.made_again(
                subclass, kind, env, *arguments, config=config, progress=progress
            )
        try:
            resumed._changers = needed
            held = [x for x in changes if getattr(resumed.config, x) != getattr(config, x)]
            if held and _subclasses.is_users(subclass):
                raise UsageError(f"{subclass.__name__} sets {held[0]} itself, so change it there")
            _reopen(resumed, run, saved, settings)
        except BaseException:
            resumed.close()
            raise
    return resumed


def _trainer_class(
    folder: Path,
    named: object,
    given: str | type[Trainer] | None,
    kind: type[Algorithm],
    trusted: bool,
) -> type[Trainer]:
    """The usual one for the algorithm, or the user's subclass that the run names."""
    usual = TRAINERS.get(kind, Trainer)
    if given is None and named is None:
        return usual
    if given is None:
        name = trust.printable(str(named).rpartition(":")[2])
        again = f"in Python, pass that class again, as trainer={name}"
        if ":" not in str(named):
            raise UsageError(f"{folder} was trained by the subclass {name}: {again}")
        if not trusted:
            raise UsageError(
                f"{folder} was trained by the subclass {trust.printable(str(named))}: {again}; or "
                f"if you trust that code, {trust.TRUST}"
            )
    found = load(given or str(named))
    others = tuple(set(TRAINERS.values()) - {usual})
    if not (isinstance(found, type) and issubclass(found, Trainer)) or issubclass(found, others):
        raise UsageError(
            f"trainer must be the class of a {name_of(kind)} trainer, not {found!r:.60}"
        )
    return found


def _reopen(
    trainer: Trainer, folder: run_folder.RunFolder, saved: Saved, given: Collection[str]
) -> None:
    """Make `trainer` the run in `folder`, whose config.yaml is `saved`. Nothing is written.

    `given` has the keys whose values came from the caller.
    """
    recorder, data, names = trainer._recorder, trainer._run, trainer._names
    trainer.out, recorder.folder = folder.name, folder
    recorder.checkpoints = folder.checkpoints.frames()
    trainer._names = {k: saved[k] if x in (None, UNNAMED) else x for k, x in names.items()}
    check = partial(_check_settings, trainer, folder.name, given)
    if (state := folder.checkpoints.load(recorder.buffers, check)) is None:
        return
    config, before, now = data.config, state["settings"], trainer._settings()
    if before["total_frames"] != config.total_frames < state["frames"]:
        raise UsageError(
            f"total_frames cannot be {config.total_frames}: the run has done {state['frames']:,}"
        )
    warn_if_moved(state["machine"], machine(config))
    optimizers = [x for algorithm in data.algorithms for x in optimizers_in(algorithm)]
    rates = [group["lr"] for optimizer in optimizers for group in optimizer.param_groups]
    try:
        if migration.is_version_1(state):
            state["parts"] = migration.migrated_parts(state["parts"], data)
        with trainer._checkpointing():
            trainer.load_state_dict(state)
    except (KeyError, RuntimeError) as error:
        detail = " ".join(str(error).split())
        raise UsageError(
            f"the checkpoint of {folder.name} does not fit this env and config: {detail:.300}"
        ) from error
    recorder.unlogged = state["unlogged"]
    trainer._rescheduled = any(before.get(k) != now.get(k) for k in ("total_frames", "schedule"))
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    for group, lr in zip(groups, rates, strict=True):
        group["base_lr"] = lr
        if before["lr"] != config.lr:
            group["lr"] = group["scheduled_lr"] = lr


def _check_settings(trainer: Trainer, folder: Path, given: Collection[str], state: Saved) -> None:
    if migration.is_version_1(state):
        migration.migrate_settings(state["settings"])
    after, fields = _fixed(trainer._settings()), type(trainer.config).model_fields
    # A key that is newer than the checkpoint must have its default.
    defaults = {key: plain(x.get_default(call_default_factory=True)) for key, x in fields.items()}
    before = _fixed(merged(defaults, state["settings"]))
    if before["env"] is None or not isinstance(trainer.config, AlgorithmConfig):
        after["env"] = before["env"]  # it had no name, or is data that checks itself
    for key, was, now in trust.differences(before, after):
        told = "was given" if key.partition(".")[0] in given else "its config.yaml has"
        raise UsageError(f"{folder} was trained with {key}={was}, but {told} {now}")
    if _is_on_ray(state["settings"]) != _is_on_ray(trainer._settings()):
        raise UsageError("a run can move to another Ray cluster, but not onto Ray or off it")


def _fixed(settings: GivenOptions) -> dict[str, object]:
    """What a resumed run may not change."""
    return {key: value for key, value in settings.items() if key not in run_folder.CHANGEABLE}


def _is_on_ray(settings: GivenOptions) -> bool:
    return settings.get("ray", {}).get("address") is not None


def _unchangeable(key: str, saved: Saved) -> UsageError:
    free = ", ".join(name for name in run_folder.CHANGEABLE if name in saved)
    return UsageError(f'a resumed run cannot change "{key}", but only {free}')
