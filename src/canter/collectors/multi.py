"""Collection in worker processes, each with its own env and its own copy of the policy."""

from collections.abc import Callable
from typing import Any

from tensordict import TensorDictBase

from canter.collectors._pooled import PooledCollector
from canter.collectors.single import Collector


class MultiSyncCollector(PooledCollector):
    """Workers that each collect their share of every batch, and wait between batches.

    It takes the keywords of `Collector`, and these:

    Args:
        create_env_fn: a list with a function for each worker, or one function and `num_workers`.
            `create_env_kwargs`, `policy_factory` and the env's and policy's devices may be lists.
        cat_results: "stack", the default, gives [workers, *env.batch_size, time]. 0 or -1 joins
            the workers' batches along that dimension.
        update_at_each_batch: by default, the workers get the policy's weights before a batch if
            those have changed. True always sends them, and False leaves it to
            `update_policy_weights_`.
        timeout: seconds after which a step counts as hung.
        restart_workers: how many failed workers to replace before raising. A replacement's first
            row is padding that truncates the lost episodes; see `("collector", "mask")`.

    >>> from canter.collectors import MultiSyncCollector
    >>> from canter.envs import GymEnv
    >>> make = lambda: GymEnv("CartPole-v1")
    >>> with MultiSyncCollector([make, make], frames_per_batch=100) as collector:
    ...     collector.next().shape
    torch.Size([2, 50])
    """

    _workers_share_a_batch = True

    def _batch(self) -> TensorDictBase:
        for index in self._idle():  # all of them, unless Ctrl-C interrupted this batch before
            self._order(index, self.frames < self.init_random_frames)
        return self._gathered(self._await(first=False))


class MultiAsyncCollector(PooledCollector):
    """Workers that each collect whole batches, and go on while the caller trains.

    Batches come in the order in which they are finished, and may be from older weights: see
    `("collector", "policy_version")`. The keywords are those of `MultiSyncCollector`.

    >>> from canter.collectors import MultiAsyncCollector
    >>> from canter.envs import GymEnv
    >>> make = lambda: GymEnv("CartPole-v1")
    >>> with MultiAsyncCollector([make, make], frames_per_batch=100, total_frames=300) as collector:
    ...     [len(batch) for batch in collector]
    [100, 100, 100]
    """

    _workers_share_a_batch = False

    def _batch(self) -> TensorDictBase:
        return self._first_finished()


class AsyncCollector(MultiAsyncCollector):
    """A `MultiAsyncCollector` with one worker.

    >>> from canter.collectors import AsyncCollector
    >>> from canter.envs import GymEnv
    >>> def count_frames():
    ...     with AsyncCollector(lambda: GymEnv("CartPole-v1"), frames_per_batch=50) as collector:
    ...         return len(collector.next())
    """

    def __init__(
        self,
        create_env_fn: Callable[..., object],
        policy: Callable[..., object] | None = None,
        **options: Any,
    ) -> None:
        super().__init__([create_env_fn], policy, **options)


Collector._in_workers = {True: MultiSyncCollector, False: MultiAsyncCollector}
