"""A recipe's workers on a Ray cluster."""

import copy
from functools import partial
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator, Field
from torch import nn

from canter._workers.cluster import checked_address, checked_resources
from canter._workers.ray_pool import DEFAULT_START_TIMEOUT
from canter.collectors._ray import MAX_LAG, RayCollector
from canter.trainers._config import user_code
from canter.trainers._config.base import Count, Group, Number
from canter.trainers._envs.sources import EnvSource


class Ray(Group):
    """Where and how the workers run on Ray."""

    address: Annotated[str, AfterValidator(checked_address)] | None = None
    """The head of a Ray cluster that you have started, as HOST:PORT, or "auto" for the one that
    this machine belongs to. The `num_workers` workers then run on it."""
    max_lag: Count = Field(default=0, ge=0, le=MAX_LAG)
    """Batches that the workers may collect ahead while the learner trains. With 0, they wait."""
    resources: Annotated[dict[str, Number], AfterValidator(checked_resources)] = Field(
        default_factory=dict
    )
    """What each worker holds, as in `ray.resources.CPU=4`. By default, one CPU."""
    start_timeout: Number = Field(default=DEFAULT_START_TIMEOUT, gt=0)
    """Seconds to wait for the cluster to have room for another worker."""


class OnRay(Group):
    """The settings of the recipes that can collect on a cluster."""

    ray: Ray = Ray()
    """Collecting on a Ray cluster."""

    @pydantic.model_validator(mode="after")
    def _complete(self) -> Self:
        if self.ray.address is None and (self.ray.max_lag or self.ray.resources):
            raise ValueError("ray.max_lag and ray.resources need a cluster: give ray.address")
        if self.ray.address is not None and not dict(self)["num_workers"]:
            raise ValueError("ray.address needs num_workers, the number of workers to run there")
        return self


def collector_on_ray(
    config: Any, source: EnvSource, envs: int, policy: nn.Module, **options: Any
) -> RayCollector:
    """Workers with `envs` envs each."""
    # Other machines lack the user's files, so the code in them travels in place of its name.
    source = copy.copy(source)
    source.env = _loaded(source.env)
    source.transforms = tuple(
        own | {"name": _loaded(own["name"])} for own in map(dict, source.transforms)
    )
    device = config.device.partition(":")[0] if config.ray.resources.get("GPU") else "cpu"
    return RayCollector(partial(source.batch, envs, device), policy, **dict(config.ray), **options)


def _loaded(name: Any) -> Any:
    return user_code.load(name) if isinstance(name, user_code.Reference) else name
