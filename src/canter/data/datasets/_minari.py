"""Reading local Minari datasets."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDict

from canter._errors import UsageError, nearest, require
from canter.data.replay_buffers import LazyTensorStorage, TensorDictReplayBuffer
from canter.data.replay_buffers._layout import object_array, wrap
from canter.data.replay_buffers.storages import Storage
from canter.data.specs.base import Device


def import_minari() -> Any:
    require("h5py", "minari")
    require("PIL", "minari")
    return require("minari", "minari")


def locate(dataset_id: str, root: str | os.PathLike[str] | None) -> tuple[Path, Path]:
    """The folder of all datasets, and that of this one."""
    try:
        import_minari().dataset.minari_dataset.parse_dataset_id(dataset_id)
    except (ValueError, TypeError):
        raise UsageError(f'{dataset_id!r} is not a Minari id such as "pendulum/mixed-v0"') from None
    home = Path(root or os.environ.get("MINARI_DATASETS_PATH") or "~/.minari/datasets").expanduser()
    home = home.absolute()  # Minari cannot write under a relative path
    return home, home / dataset_id


class MinariExperienceReplay(TensorDictReplayBuffer):
    """A buffer that holds a local Minari dataset, with the values and dtypes that were written.

    Rows have `observation`, `action`, `episode`, and under "next" `observation`, `reward` and the
    three flags. The dataset is looked for in `root`, or in Minari's own folder if there is no
    `root` or `load_from_local_minari` is set. Nothing is ever downloaded. Rows go in `storage`, by
    default a `LazyTensorStorage` on `device`. `options` are `TensorDictReplayBuffer`'s.

    >>> import tempfile
    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.data import MinariExperienceReplay, write_minari
    >>> steps = TensorDict({
    ...     "observation": torch.tensor([[0.0], [1.0]]), "action": torch.tensor([0, 1]),
    ...     "next": {"observation": torch.tensor([[1.0], [2.0]]), "reward": torch.ones(2, 1),
    ...              "done": torch.tensor([[False], [True]])}}, batch_size=[2])
    >>> with tempfile.TemporaryDirectory() as root:
    ...     _ = write_minari("demo/tiny-v0", steps, root=root)
    ...     dataset = MinariExperienceReplay("demo/tiny-v0", batch_size=8, root=root)
    >>> len(dataset), dataset.sample()["next", "reward"].shape
    (2, torch.Size([8, 1]))
    """

    def __init__(
        self,
        dataset_id: str,
        batch_size: int | None = None,
        *,
        root: str | os.PathLike[str] | None = None,
        download: bool = False,
        split_trajs: bool = False,
        load_from_local_minari: bool = False,
        storage: Storage | None = None,
        device: Device = "cpu",
        **options: Any,
    ) -> None:
        if split_trajs:
            raise UsageError(
                "rows are single steps: for whole episodes, sample with a SliceSampler"
            )
        home, folder = locate(dataset_id, None if load_from_local_minari else root)
        if not (folder / "data" / "metadata.json").exists():
            found = [str(p.parents[1].relative_to(home)) for p in home.glob("**/metadata.json")]
            raise UsageError(
                f'there is no dataset "{dataset_id}" in {home}{nearest(dataset_id, found)}'
                + ("; canter does not download" if download else "")
                + f"; `minari download {dataset_id}` fetches a published one"
            )
        dataset = _open(folder / "data")
        steps = dataset.total_steps
        storage = LazyTensorStorage(steps, device=device) if storage is None else storage
        if storage.max_size < steps or storage.ndim != 1:
            raise UsageError(f"the dataset needs a storage with ndim=1 and max_size>={steps}")
        super().__init__(storage=storage, batch_size=batch_size, **options)
        self.dataset_id = dataset_id
        self.observation_space: gym.Space = dataset.observation_space
        self.action_space: gym.Space = dataset.action_space
        self.env_id: str | None = dataset.env_spec and dataset.env_spec.id
        for episode in _read_episodes(dataset, folder):
            self.extend(episode)
        if self.write_count != steps:
            raise UsageError(f"{folder} is damaged: it has {self.write_count} of its {steps} steps")


# What Minari, h5py and json raise for a file that is not as it should be.
_DAMAGE = (OSError, ValueError, KeyError, AssertionError, RuntimeError)


def _open(data: Path) -> Any:
    minari = import_minari()
    try:
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(data)
        # Without spaces Minari would build the env, and so import whatever the file names.
        if not {"observation_space", "action_space"} <= metadata.keys():
            raise ValueError("its metadata lacks the observation and action spaces")
        dataset = minari.MinariDataset(data)
        if not dataset.total_steps:
            raise ValueError("it has no steps")
    except _DAMAGE as error:
        raise UsageError(f"cannot read the dataset in {data.parent}: {error}") from error
    return dataset


def _read_episodes(dataset: Any, folder: Path) -> Iterator[TensorDict]:
    try:
        for episode in dataset.iterate_episodes():
            steps = len(episode.rewards)
            seen = TensorDict({"all": _from_minari(episode.observations)}, [steps + 1])
            reward, ended, cut = (
                torch.from_numpy(np.asarray(values)).reshape(steps, 1)
                for values in (episode.rewards, episode.terminations, episode.truncations)
            )
            outcome = {
                "observation": seen[1:].get("all"),
                "reward": reward,
                "done": ended.bool() | cut.bool(),
                "terminated": ended.bool(),
                "truncated": cut.bool(),
            }
            step = {
                "observation": seen[:-1].get("all"),
                "action": _from_minari(episode.actions),
                "episode": torch.full((steps,), episode.id),
                "next": outcome,
            }
            yield TensorDict(step, [steps])
    except _DAMAGE as error:
        raise UsageError(f"cannot read the dataset in {folder}: {error}") from error


def _from_minari(value: object) -> object:
    if isinstance(value, tuple):
        value = {str(position): part for position, part in enumerate(value)}
    if isinstance(value, dict):
        return {key: _from_minari(part) for key, part in value.items()}
    return wrap(object_array(value)) if isinstance(value, list) else torch.from_numpy(value)
