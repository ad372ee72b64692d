"""Fitting a config's sizes to the env and to each other."""

from collections.abc import Mapping
from typing import TypeVar

import torch

from canter import _ranks
from canter._errors import UsageError
from canter._limits import gigabytes, memory_room
from canter.algorithms._configs import AlgorithmConfig
from canter.envs import EnvBase

C = TypeVar("C", bound=AlgorithmConfig)
_MAX_BATCH_BYTES = 2**35
_COMPILE_SECONDS = 1.2  # a first compilation of an update and a policy, on a typical CPU
_INDUCTOR_SECONDS = 45  # the same for other devices
_STEPS_LIKE_AN_UPDATE = 12  # of a recurrent network, which have as many operations as an update
_POLICY_SECONDS = 2e-4  # what capture saves in one call of a policy


def with_compile(config: C, seconds_saved: float) -> C:
    """`compile=auto` decided: whether capture saves more than it takes, given that of updates."""
    if config.compile != "auto":
        return config
    unrolled = (config.sequence_steps or 0) / _STEPS_LIKE_AN_UPDATE
    saved = seconds_saved * (1 + unrolled) + config.total_frames / config.num_envs * _POLICY_SECONDS
    taken = _COMPILE_SECONDS if torch.device(config.device).type == "cpu" else _INDUCTOR_SECONDS
    return config._updated({"compile": saved > taken * (1 + unrolled)})


def with_sizes(
    config: C, usual: Mapping[str, object], env: EnvBase, steps: int, unit: int, ranks: int
) -> C:
    """Apply the `usual` settings, bend sizes that were not chosen, and refuse odd ones that were.

    A batch has a multiple of `unit` steps from each env, and by default at least `steps`.
    """
    workers = (config.num_workers or 1) * ranks
    if env.batch_size.numel() > 1:  # it batches itself
        usual = {**usual, "num_envs": env.batch_size.numel() * workers}
    chosen, first = config.model_fields_set, config._with_defaults(usual)
    envs, frames = first.num_envs, first.frames_per_batch
    if "num_envs" not in chosen and env.batch_size.numel() == 1:
        envs = rounded_up(envs, workers)
        while "frames_per_batch" in chosen and frames % (envs * unit) and envs > workers:
            envs -= workers
    if "frames_per_batch" not in chosen:
        frames = rounded_up(max(frames, steps * envs), envs * unit)
    check_multiple("num_envs", envs, "num_workers", first.num_workers or 1)
    check_multiple("num_envs", envs, "num_workers*ranks" if first.num_workers else "ranks", workers)
    check_multiple("frames_per_batch", frames, "num_envs", envs)
    check_multiple("frames_per_batch", frames, "num_envs*sequence_length", envs * unit)
    if (size := 2 * frames * observation_bytes(env)) > _MAX_BATCH_BYTES:
        raise UsageError(
            f"frames_per_batch={frames} needs {size / 2**30:.0f} GiB a batch; the limit is 32"
        )
    if size / ranks > memory_room():
        raise UsageError(
            f"frames_per_batch={frames} cannot fit: a batch needs {gigabytes(size / ranks)} of "
            f"memory, and this process may have {gigabytes(memory_room())}"
        )
    return first._updated({"num_envs": envs, "frames_per_batch": frames})


def observation_bytes(env: EnvBase) -> int:
    specs = [spec for spec in env._step_layout.observations.values() if spec.dtype is not None]
    return sum(s.shape.numel() * s.dtype.itemsize for s in specs) // env.batch_size.numel()


def rounded_up(size: int, unit: int) -> int:
    return -(-size // unit) * unit


def check_multiple(name: str, size: int, of: str, count: int) -> None:
    if size % count:
        raise UsageError(f"{name}={size} must be a multiple of {of}={count}")


def check_minibatch(size: int, steps: int) -> None:
    """Each rank takes whole sequences of `steps`."""
    check_multiple("minibatch_size", size, "sequence_length", steps)
    of = "ranks" if steps == 1 else "sequence_length*ranks"
    check_multiple("minibatch_size", size, of, steps * _ranks.count())
