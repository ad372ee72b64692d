"""Reading D4RL's HDF5 files (Fu et al. 2020)."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from canter._errors import UsageError, nearest, require
from canter.data.replay_buffers import LazyTensorStorage, TensorDictReplayBuffer
from canter.data.specs.base import Device


class D4RLExperienceReplay(TensorDictReplayBuffer):
    """A buffer that holds a local D4RL dataset, with the keys of `MinariExperienceReplay`.

    "hopper-medium-v2" is the file `hopper_medium-v2.hdf5` in `root`, by default D4RL's own folder.
    Nothing is ever downloaded, whatever `direct_download` says. In a file without
    `next_observations`, a step that was cut off has no known outcome, and is left out. `options`
    are `TensorDictReplayBuffer`'s.

    >>> import tempfile
    >>> import h5py
    >>> from canter.data import D4RLExperienceReplay
    >>> columns = {"observations": [[0.0], [1.0]], "actions": [[1.0], [1.0]], "rewards": [1.0, 1.0]}
    >>> with tempfile.TemporaryDirectory() as root:
    ...     with h5py.File(f"{root}/walk_random-v2.hdf5", "w") as file:
    ...         file.update(columns, terminals=[False, True])
    ...     len(D4RLExperienceReplay("walk-random-v2", root=root))
    2
    """

    def __init__(
        self,
        dataset_id: str,
        batch_size: int | None = None,
        *,
        root: str | os.PathLike[str] | None = None,
        direct_download: bool | None = None,
        split_trajs: bool = False,
        device: Device = "cpu",
        **options: Any,
    ) -> None:
        if split_trajs:
            raise UsageError(
                "rows are single steps: for whole episodes, sample with a SliceSampler"
            )
        home = Path(root or os.environ.get("D4RL_DATASET_DIR") or "~/.d4rl/datasets").expanduser()
        files = {file.stem.replace("_", "-").lower(): file for file in home.glob("*.hdf5")}
        if (file := files.get(name := dataset_id.replace("_", "-").lower())) is None:
            raise UsageError(
                f'there is no dataset "{dataset_id}" in {home}{nearest(name, files)}; canter does '
                "not download, so put its .hdf5 file there"
            )
        try:
            with require("h5py", "minari").File(file) as columns:
                steps = _steps(columns)
        except (OSError, KeyError, ValueError, RuntimeError) as error:
            raise UsageError(f"cannot read the dataset in {file}: {error}") from error
        storage = LazyTensorStorage(len(steps), device=device)
        super().__init__(storage=storage, batch_size=batch_size, **options)
        self.dataset_id = dataset_id
        self.extend(steps)


def _steps(columns: Any) -> TensorDict:
    def column(name: str) -> torch.Tensor:
        return torch.from_numpy(np.asarray(columns[name]))

    observation, ended = column("observations"), column("terminals").bool().flatten()
    cut = column("timeouts").bool().flatten() & ~ended if "timeouts" in columns else ended & False
    cut[-1] = ~ended[-1]
    episode = torch.cat([torch.zeros(1, dtype=torch.int64), (ended | cut).cumsum(0)[:-1]])
    if "next_observations" in columns:
        following, known = column("next_observations"), torch.ones_like(cut)
    else:  # behind a termination any observation will do
        following = observation[(torch.arange(len(cut)) + ~(ended | cut)).long()]
        known, cut = ~cut, cut.roll(-1) & ~ended
    outcome = {
        "observation": following,
        "reward": column("rewards").reshape(-1, 1),
        "done": (ended | cut)[:, None],
        "terminated": ended[:, None],
        "truncated": cut[:, None],
    }
    step = {"observation": observation, "action": column("actions"), "episode": episode}
    return TensorDict(step | {"next": outcome}, [len(cut)])[known]
