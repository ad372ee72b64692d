"""Going on with a run from its folder."""

import os
from collections.abc import Callable, Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from canter import _ranks
from canter._errors import UsageError
from canter.trainers._config.base import Config, merged, plain
from canter.trainers._config.user_code import reference_of
from canter.trainers._loops.recipe import Recipe
from canter.trainers._runs import hooks, run_folder, subclasses, trust
from canter.trainers._runs.checkpoints import machine, warn_if_moved


def resume(
    folder: str | os.PathLike[str],
    *,
    env: str | Callable[..., Any] | None = None,
    trainer: str | type[Recipe] | None = None,
    trust_code: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Recipe:
    """The trainer of a run, as it was at its newest whole checkpoint. Call `train` to go on.

    A larger `total_frames` extends the run, and stretches its schedules. If the run names the
    user's own code, pass the objects again under their keys, or allow their import with
    `trust_code`. That holds for a subclass too, as `trainer`. Add hooks again: `train` refuses to
    go on without one that changed what was learned, unless you give `hooks=[]`.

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
    needed = hooks.changers_in(settings.pop("hooks", saved.get("hooks", [])))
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
        recipe, env, config = run_folder.open_config(
            path, trust_code=trust_code, env=env, to_train=True, trainer=trainer, **settings
        )
        named = saved["env"]
        is_simulator = isinstance(config, Config) and named and not trust.may_name_code(named)
        if is_simulator and reference_of(env) != named:
            raise _unchangeable("env", saved)
        total, config = config.total_frames, config._updated(changes)
        if config.total_frames > total and "schedule" not in changes and _was_frozen(run, config):
            config = config._updated({"schedule": {"frames": None}})
        resumed: Recipe = subclasses.made_again(recipe, env, config, *arguments, progress)
        resumed._changers = needed
        try:
            held = [x for x in changes if getattr(resumed.config, x) != getattr(config, x)]
            if held and subclasses.is_subclass(recipe):
                raise UsageError(f"{recipe.__name__} sets {held[0]} itself, so change it there")
            _reopen(resumed, run, named, settings)
        except BaseException:
            resumed.close()
            raise
    return resumed


def _was_frozen(run: run_folder.RunFolder, config: Any) -> bool:
    """Whether `schedule.frames` is not the user's choice, but a total that the run once had.

    Version 0.1, whose checkpoints have no "postponed", wrote it there when it extended a run.
    """
    if not hasattr(config, "schedule") or (frames := config.schedule.frames) is None:
        return False
    for state in run.checkpoints.states():
        if "postponed" in state:
            return False
        if state["settings"]["schedule"]["frames"] is None:
            return state["settings"]["total_frames"] == frames
    return False


def _reopen(
    trainer: Recipe, folder: run_folder.RunFolder, env: str | None, given: Collection[str]
) -> None:
    """Make `trainer` the run in `folder`, whose config.yaml names `env`. Nothing is written.

    `given` has the keys whose values came from the caller.
    """
    trainer.out, trainer._folder = folder.name, folder
    trainer._env_name = trainer._env_name or env
    trainer._checkpoints = folder.checkpoints.frames()
    check = partial(_check_settings, trainer, folder.name, given)
    if (state := folder.checkpoints.load(trainer._buffers, check)) is None:
        return
    config, before, now = trainer.config, state["settings"], trainer._settings()
    if before["total_frames"] != config.total_frames < state["frames"]:
        raise UsageError(
            f"total_frames cannot be {config.total_frames}: the run has done {state['frames']:,}"
        )
    warn_if_moved(state["machine"], machine(config))
    try:
        with trainer._checkpointing():
            trainer.load_state_dict(state)
    except (KeyError, RuntimeError) as error:
        detail = " ".join(str(error).split())
        raise UsageError(
            f"the checkpoint of {folder.name} does not fit this env and config: {detail:.300}"
        ) from error
    trainer._unlogged = state["unlogged"]
    trainer._rescheduled = any(before.get(k) != now.get(k) for k in ("total_frames", "schedule"))
    for optimizer in trainer._optimizers() if before["lr"] != config.lr else ():
        for group in optimizer.param_groups:
            group["lr"] = group["scheduled_lr"] = config.lr


def _check_settings(
    trainer: Recipe, folder: Path, given: Collection[str], state: Mapping[str, Any]
) -> None:
    # A key that is newer than the checkpoint must have its default.
    before = _fixed(merged(plain(trainer._config_class()), state["settings"]))
    after = _fixed(trainer._settings())
    if before["env"] is None or not isinstance(trainer.config, Config):
        after["env"] = before["env"]  # it had no name, or is data that checks itself
    for key, was, now in trust.differences(before, after):
        told = "was given" if key.partition(".")[0] in given else "its config.yaml has"
        raise UsageError(f"{folder} was trained with {key}={was}, but {told} {now}")
    if _is_on_ray(state["settings"]) != _is_on_ray(trainer._settings()):
        raise UsageError("a run can move to another Ray cluster, but not onto Ray or off it")


def _fixed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """What a resumed run may not change."""
    return {key: value for key, value in settings.items() if key not in run_folder.CHANGEABLE}


def _is_on_ray(settings: Mapping[str, Any]) -> bool:
    return settings.get("ray", {}).get("address") is not None


def _unchangeable(key: str, saved: Mapping[str, Any]) -> UsageError:
    free = ", ".join(name for name in run_folder.CHANGEABLE if name in saved)
    return UsageError(f'a resumed run cannot change "{key}", but only {free}')
