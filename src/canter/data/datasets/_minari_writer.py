"""Writing rollouts as a local Minari dataset."""

import math
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict import TensorDictBase

from canter._errors import UsageError
from canter._keys import MASK, TRAJ_IDS, Key, as_keys, as_path, is_group, show
from canter._storage.atomic import sync_folder
from canter._storage.raw import carrier, row_bytes, to_numpy
from canter.data.datasets._minari import import_minari, locate
from canter.data.replay_buffers._layout import Layout, flatten
from canter.data.replay_buffers._runs import DONE, TERMINATED, TRUNCATED, terminated


def write_minari(
    dataset_id: str,
    rollouts: TensorDictBase | Iterable[TensorDictBase],
    *,
    root: str | os.PathLike[str] | None = None,
    observation_keys: Key | list[Key] = "observation",
    observation_space: gym.Space | None = None,
    action_space: gym.Space | None = None,
    env_id: str | None = None,
) -> Path:
    """Write batches [..., time] as a new Minari dataset, whole or not at all. Returns its folder.

    Episodes may run on from one batch into the next, and unfinished ones are marked truncated.
    Several `observation_keys` make a Dict observation. A space that is not given is an unbounded
    Box. `env_id` records which Gymnasium env the data came from.
    """
    minari = import_minari()
    home, folder = locate(dataset_id, root)
    if folder.exists():
        raise UsageError(f"{folder} already exists; choose another id or version, or delete it")
    env_spec = None if env_id is None else gym.spec(env_id)
    batches = [rollouts] if isinstance(rollouts, TensorDictBase) else rollouts
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=home) as scratch:
        draft, writer = Path(scratch, "dataset"), None
        draft.mkdir()
        for episode in _episodes(batches, as_keys(observation_keys)):
            if writer is None:
                writer = minari.dataset.minari_storage.MinariStorage.new(
                    draft / "data",
                    observation_space or _space(episode["observations"]),
                    action_space or _space(episode["actions"]),
                    env_spec,
                    jpeg_encoding=False,  # Minari's default for images is lossy
                )
                about = {"dataset_id": dataset_id, "minari_version": minari.__version__}
                writer.update_metadata(about)
            for part, space in (
                ("observations", writer.observation_space),
                ("actions", writer.action_space),
            ):
                episode[part] = _fit(episode[part], space, part)
            writer.update_episodes([minari.data_collector.EpisodeBuffer(**episode, infos={})])
        if writer is None:
            raise UsageError("the rollouts have no steps")
        for path in (draft / "data").iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(folder)
    sync_folder(folder.parent)
    return folder


def _episodes(batches: Iterable[TensorDictBase], keys: list[Key]) -> Iterator[dict[str, Any]]:
    """Whole episodes, as the arguments of Minari's `EpisodeBuffer`."""
    needed = [*keys, *(("next", key) for key in keys), "action", ("next", "reward"), DONE]
    unfinished: dict[int, list[TensorDictBase]] = {}  # by trajectory id, or else by env
    layout = None
    for batch in batches:
        if missing := [show(key) for key in needed if batch.get(key, None) is None]:
            raise UsageError(f"the rollouts lack {', '.join(missing)}")
        if not batch.ndim:
            raise UsageError("a rollout needs a batch_size whose last dimension is time")
        lanes = batch.reshape(math.prod(batch.shape[:-1]), batch.shape[-1])
        for env, lane in enumerate(lanes.unbind(0)):
            if (real := lane.get(MASK, None)) is not None:
                lane = lane[real.reshape(-1)]
            if not len(lane):
                continue
            ids = lane.get(TRAJ_IDS, lane.get("episode", torch.full((len(lane),), env)))
            ids = to_numpy(ids).reshape(len(lane))
            done = to_numpy(lane[DONE]).reshape(len(lane))
            lane = lane.select(*needed, TERMINATED, TRUNCATED, strict=False).cpu().clone()
            layout = layout or Layout.of(lane, flatten(lane), 1)
            layout.check(flatten(lane), tuple(lane.shape))
            stops = np.flatnonzero(np.logical_or(done, np.append(ids[1:] != ids[:-1], True))) + 1
            for start, stop in zip([0, *stops[:-1].tolist()], stops.tolist(), strict=True):
                unfinished.setdefault(ids[start], []).append(lane[start:stop])
                if done[stop - 1]:
                    yield _to_minari(unfinished.pop(ids[start]), keys)
    for pieces in unfinished.values():
        yield _to_minari(pieces, keys)


def _to_minari(pieces: Sequence[TensorDictBase], keys: list[Key]) -> dict[str, Any]:
    steps: TensorDictBase = torch.cat(list(pieces))
    count = len(steps)

    def observations(before: Any, after: Any, key: Key) -> Any:
        if is_group(before):
            return {k: observations(v, after.get(k), (key, k)) for k, v in before.items()}
        before, after = _arrays(before, key), _arrays(after, key)
        if not np.array_equal(row_bytes(before)[1:], row_bytes(after)[:-1]):
            raise UsageError(
                f'within an episode {show(key)} is not the "next" one of the step before, and '
                f"Minari keeps only one of the two; give whole rollouts, with {show(TRAJ_IDS)}"
            )
        return np.concatenate([before[:1], after])

    seen = {
        ".".join(as_path(key)): observations(steps.get(key), steps.get(("next", key)), key)
        for key in keys
    }
    ended = to_numpy(terminated(flatten(steps), (count,), "cpu")).reshape(count)
    cut = to_numpy(steps.get(TRUNCATED, torch.zeros(count, dtype=torch.bool))).reshape(count).copy()
    cut[-1] |= not ended[-1]
    reward = _arrays(steps["next", "reward"], ("next", "reward"))
    if reward.size != count:
        raise UsageError(f"Minari keeps one reward a step, not {list(reward.shape[1:])}")
    return {
        "observations": seen if len(keys) > 1 else next(iter(seen.values())),
        "actions": _arrays(steps.get("action"), "action"),
        "rewards": reward.reshape(count),
        "terminations": ended,
        "truncations": cut,
    }


def _arrays(value: Any, key: Key) -> Any:
    if is_group(value):
        return {name: _arrays(part, (key, name)) for name, part in value.items()}
    if not isinstance(value, torch.Tensor) or carrier(value.dtype) is not value.dtype:
        raise UsageError(f"{show(key)} is not a tensor of a dtype that Minari can keep")
    return to_numpy(value)


def _space(values: Any) -> gym.Space:
    if isinstance(values, dict):
        return gym.spaces.Dict({key: _space(part) for key, part in values.items()})
    low, high = -np.inf, np.inf
    if values.dtype.kind != "f":
        limits = np.iinfo(values.dtype) if values.dtype.kind != "b" else None
        low, high = (limits.min, limits.max) if limits else (0, 1)
    return gym.spaces.Box(low, high, values.shape[1:], values.dtype)


def _fit(values: Any, space: gym.Space, label: str) -> Any:
    """`values` nested as `space` is, or an error if they are not of that space's shape."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        is_dict = isinstance(space, gym.spaces.Dict)
        spaces: Any = space.spaces if is_dict else {str(i): s for i, s in enumerate(space.spaces)}
        if isinstance(values, dict) and values.keys() == spaces.keys():
            parts = {key: _fit(values[key], spaces[key], label) for key in spaces}
            return parts if is_dict else tuple(parts.values())
    elif not isinstance(values, dict) and values.shape[1:] == space.shape:
        return values
    raise UsageError(f"the {label} are like {_space(values)}, which does not fit {space}")
