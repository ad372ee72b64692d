"""Going on with a run from its folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from canter import _ranks
from canter._errors import UsageError
from canter.trainers import _run
from canter.trainers.recipe import Recipe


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
    changes = {key: settings.pop(key) for key in _run.CHANGEABLE if key in settings}
    saved = _run.read_config(path).values
    if fixed := [key for key in settings if not _run.may_name_code(saved.get(key))]:
        raise UsageError(
            f'a resumed run cannot change "{fixed[0]}", but only {", ".join(_run.CHANGEABLE)}'
        )
    if "ray" in changes and "ray" in saved:  # an address that the caller gives needs no trust
        settings["ray"] = changes["ray"]
    run = _run.RunFolder(path)
    _ranks.join()
    with run.locked():
        recipe, env, config = _run.open_config(path, trust_code=trust_code, env=env, **settings)
        total, wanted = config.total_frames, config._updated(changes).total_frames
        config = (config if wanted == total else config._extended(wanted))._updated(changes)
        trainer = recipe(env, config, progress=progress)
        try:
            trainer._reopen(run, saved)
            if wanted != total and wanted < trainer.frames:
                raise UsageError(
                    f"total_frames cannot be {wanted}: the run has done {trainer.frames:,}"
                )
        except BaseException:
            trainer.close()
            raise
    return trainer
