"""Going on with a run from its folder."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from canter import _ranks
from canter._errors import UsageError
from canter.trainers._config.base import Config
from canter.trainers._config.user_code import reference_of
from canter.trainers._loops.recipe import Recipe
from canter.trainers._runs import run_folder


def resume(
    folder: str | os.PathLike[str],
    *,
    env: str | Callable[..., Any] | None = None,
    trust_code: bool = False,
    progress: bool = True,
    **settings: Any,
) -> Recipe:
    """The trainer of a run, as it was at its newest whole checkpoint. Call `train` to go on.

    A larger `total_frames` extends the run. If the run names the user's own code, pass the objects
    again under their keys, or allow their import with `trust_code`. Hooks must be added again.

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
    if fixed := [key for key in settings if not run_folder.may_name_code(saved.get(key))]:
        raise _unchangeable(fixed[0], saved)
    if "ray" in changes and "ray" in saved:  # an address that the caller gives needs no trust
        settings["ray"] = changes["ray"]
    run = run_folder.RunFolder(path)
    if not trust_code:
        run_folder.refuse_links(run.entered())
    _ranks.join()
    with run.locked():
        recipe, env, config = run_folder.open_config(
            path, trust_code=trust_code, env=env, **settings
        )
        named = saved["env"]
        is_simulator = isinstance(config, Config) and named and not run_folder.may_name_code(named)
        if is_simulator and reference_of(env) != named:
            raise _unchangeable("env", saved)
        total, wanted = config.total_frames, config._updated(changes).total_frames
        if hasattr(config, "schedule"):  # a total that was raised in config.yaml extends it too
            total = run.checkpoints.total_frames() or total
        if wanted != total:
            config = config._updated({"total_frames": total})._extended(wanted)
        trainer = recipe(env, config._updated(changes), progress=progress)
        try:
            trainer._reopen(run, named, settings)
            if wanted != total and wanted < trainer.frames:
                raise UsageError(
                    f"total_frames cannot be {wanted}: the run has done {trainer.frames:,}"
                )
        except BaseException:
            trainer.close()
            raise
    return trainer


def _unchangeable(key: str, saved: Mapping[str, Any]) -> UsageError:
    free = ", ".join(name for name in run_folder.CHANGEABLE if name in saved)
    return UsageError(f'a resumed run cannot change "{key}", but only {free}')
