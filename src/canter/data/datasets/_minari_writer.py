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
from canter._storage.atomic import sync, sync_folder
from canter._storage.raw import carrier, row_bytes, to_numpy
from canter.data.datasets._minari import import_minari, locate
from canter.data.datasets._minari_spaces import fits, in_space, spaces_of, widest_space
from canter.data.replay_buffers._layout import Layout, flatten
from canter.data.replay_buffers._runs import DONE, TERMINATED, TRUNCATED, terminated

Entries = dict[str | None, Key]  # the key of each entry of a Dict, or under None the one key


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
    Several `observation_keys` make a Dict observation. `env_id` names the Gymnasium env that the
    data came from. A space that is not given is that env's, or else an unbounded Box. Choices,
    which are one-hot or counted from 0 in the rollouts, are written as their space has them.
    """
    minari = import_minari()
    home, folder = locate(dataset_id, root)
    if folder.exists():
        raise UsageError(f"{folder} already exists; choose another id or version, or delete it")
    env_spec = None if env_id is None else gym.spec(env_id)
    envs_observations = None
    if env_id is not None and (observation_space is None or action_space is None):
        envs_observations, envs_actions = spaces_of(env_id)
        action_space = envs_actions if action_space is None else action_space
    observed = envs_observations if observation_space is None else observation_space
    batches = [rollouts] if isinstance(rollouts, TensorDictBase) else rollouts
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=home) as scratch:
        draft, writer = Path(scratch, "dataset"), None
        draft.mkdir()
        for episode in _episodes(batches, as_keys(observation_keys), observed, action_space):
            if writer is None:
                seen = episode["observations"]
                # Pixels or transforms make other observations than the env's own.
                if observed is None or (observation_space is None and not fits(seen, observed)):
                    observed = widest_space(seen)
                writer = minari.dataset.minari_storage.MinariStorage.new(
                    draft / "data",
                    observed,
                    widest_space(episode["actions"]) if action_space is None else action_space,
                    env_spec,
                    jpeg_encoding=False,  # Minari's default for images is lossy
                )
                about = {"dataset_id": dataset_id, "minari_version": minari.__version__}
                writer.update_metadata(about)
            for part, space in (
                ("observations", writer.observation_space),
                ("actions", writer.action_space),
            ):
                episode[part] = in_space(episode[part], space, part)
            writer.update_episodes([minari.data_collector.EpisodeBuffer(**episode, infos={})])
        if writer is None:
            raise UsageError("the rollouts have no steps")
        for path in (draft / "data").iterdir():
            with path.open("rb+") as file:
                sync(file.fileno())
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft.rename(folder)
    sync_folder(folder.parent)
    return folder


def _entries(batch: TensorDictBase, keys: list[Key], space: gym.Space | None) -> Entries:
    """Where a space's values are in `batch`. An env has the entries of a Dict at the root."""
    if keys in (["observation"], ["action"]) and isinstance(space, gym.spaces.Dict):
        names = [str(name) for name in space]
        if all(name in batch for name in names) and not is_group(batch.get(keys[0], None)):
            return {name: name for name in names}
    return {".".join(as_path(key)) if len(keys) > 1 else None: key for key in keys}


def _episodes(
    batches: Iterable[TensorDictBase],
    keys: list[Key],
    observed: gym.Space | None,
    acts: gym.Space | None,
) -> Iterator[dict[str, Any]]:
    """Whole episodes, as the arguments of Minari's `EpisodeBuffer`."""
    unfinished: dict[int, list[TensorDictBase]] = {}  # by trajectory id, or else by env
    layout = None
    for batch in batches:
        seen, actions = _entries(batch, keys, observed), _entries(batch, ["action"], acts)
        needed = [*seen.values(), *(("next", key) for key in seen.values())]
        needed += [*actions.values(), ("next", "reward"), DONE]
        if missing := [show(key) for key in needed if batch.get(key, None) is None]:
            raise UsageError(f"the rollouts lack {', '.join(missing)}")
        if not batch.ndim:
            raise UsageError("a rollout needs a batch_size whose last dimension is time")
        streams = batch.reshape(math.prod(batch.shape[:-1]), batch.shape[-1])
        for env, stream in enumerate(streams.unbind(0)):
            if (real := stream.get(MASK, None)) is not None:
                stream = stream[real.reshape(-1)]
            if not len(stream):
                continue
            ids = stream.get(TRAJ_IDS, stream.get("episode", torch.full((len(stream),), env)))
            ids = to_numpy(ids).reshape(len(stream))
            done = to_numpy(stream[DONE]).reshape(len(stream))
            stream = stream.select(*needed, TERMINATED, TRUNCATED, strict=False).cpu().clone()
            layout = layout or Layout.of(stream, flatten(stream), 1)
            layout.check(flatten(stream), tuple(stream.shape))
            stops = np.flatnonzero(np.logical_or(done, np.append(ids[1:] != ids[:-1], True))) + 1
            for start, stop in zip([0, *stops[:-1].tolist()], stops.tolist(), strict=True):
                unfinished.setdefault(ids[start], []).append(stream[start:stop])
                if done[stop - 1]:
                    yield _to_minari(unfinished.pop(ids[start]), seen, actions)
    for pieces in unfinished.values():
        yield _to_minari(pieces, seen, actions)


def _to_minari(pieces: Sequence[TensorDictBase], seen: Entries, actions: Entries) -> dict[str, Any]:
    steps: TensorDictBase = torch.cat(list(pieces))
    count = len(steps)

    def observations(before: Any, after: Any, key: Key) -> object:
        if is_group(before):
            return {k: observations(v, after.get(k), (key, k)) for k, v in before.items()}
        before, after = _arrays(before, key), _arrays(after, key)
        if not np.array_equal(row_bytes(before)[1:], row_bytes(after)[:-1]):
            raise UsageError(
                f'within an episode {show(key)} is not the "next" one of the step before, and '
                f"Minari keeps only one of the two; give whole rollouts, with {show(TRAJ_IDS)}"
            )
        return np.concatenate([before[:1], after])

    shown = {
        name: observations(steps.get(key), steps.get(("next", key)), key)
        for name, key in seen.items()
    }
    taken = {name: _arrays(steps.get(key), key) for name, key in actions.items()}
    ended = to_numpy(terminated(flatten(steps), (count,), "cpu")).reshape(count)
    cut = to_numpy(steps.get(TRUNCATED, torch.zeros(count, dtype=torch.bool))).reshape(count).copy()
    cut[-1] |= not ended[-1]
    reward = _arrays(steps["next", "reward"], ("next", "reward"))
    if reward.size != count:
        raise UsageError(f"Minari keeps one reward a step, not {list(reward.shape[1:])}")
    return {
        "observations": shown.get(None, shown),
        "actions": taken.get(None, taken),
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
