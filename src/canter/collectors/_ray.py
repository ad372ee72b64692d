"""Collection in Ray actors. `canter.distributed` exports it."""

import copy
import math
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._workers.actor import Flat
from canter._workers.memory import Memory
from canter._workers.parcel import pack
from canter._workers.ray_pool import DEFAULT_START_TIMEOUT, RayPool
from canter._workers.supervision import Ticket
from canter.collectors._pooled import PooledCollector
from canter.collectors._worker import Server
from canter.collectors.single import for_buffer
from canter.envs._acting import device_of

MAX_LAG = 64
_TRIES = 3  # replacements in a row that may be lost before their first batch


class RayCollector(PooledCollector):
    """Workers on a Ray cluster that you have started, each stepping its envs as a local one does.

    It takes the keywords of `MultiSyncCollector`, and these:

    Args:
        sync: as `MultiSyncCollector`, every batch has a share from each worker. Otherwise, as
            `MultiAsyncCollector`, each is one worker's, and the first to be finished comes first.
        max_lag: with `sync`, workers collect up to this many batches ahead while you train.
        address: the head's "HOST:PORT". "auto" is the Ray that this process or machine has joined.
        resources: what each worker holds, as in `{"CPU": 2, "GPU": 0.25}`. By default, one CPU.
        start_timeout: seconds to wait for the cluster to have room for another worker.
        restart_workers: how many failed workers to replace. By default, all that die or hang are,
            while an error from an env or the policy is raised.

    >>> from canter.distributed import RayCollector
    >>> from canter.envs import GymEnv
    >>> make = lambda: GymEnv("CartPole-v1")
    >>> with RayCollector([make], frames_per_batch=100) as collector:  # doctest: +SKIP
    ...     collector.next().shape
    torch.Size([1, 100])
    """

    _pool: RayPool

    def __init__(
        self,
        create_env_fn: Any,
        policy: Callable[..., object] | None = None,
        *,
        sync: bool = True,
        max_lag: int = 0,
        address: str = "auto",
        resources: Mapping[str, float] | None = None,
        start_timeout: float = DEFAULT_START_TIMEOUT,
        restart_workers: int | None = None,
        **options: Any,
    ) -> None:
        if max_lag not in range(MAX_LAG + 1):
            raise ValueError(f"max_lag must be a whole number from 0 to {MAX_LAG}, got {max_lag}")
        if max_lag and not sync:
            raise ValueError("max_lag needs sync=True: without it, no worker waits for another")
        self._workers_share_a_batch, self.max_lag = sync, max_lag
        self._placement: dict[str, Any] = {"address": address, "start_timeout": start_timeout}
        self._placement["resources"] = {"CPU": 1, **(resources or {})}
        self._only_losses = restart_workers is None
        self._in_vain: dict[int, int] = {}  # replacements since each worker's last batch
        self._shapes: dict[str, Any] | None = None  # of the weights that the workers last accepted
        self._turn = threading.RLock()  # a buffer may ask for a batch from another thread
        restarts: Any = math.inf if restart_workers is None else restart_workers
        super().__init__(create_env_fn, policy, restart_workers=restarts, **options)

    def _new_pool(self, timeout: float, restarts: int) -> RayPool:
        if (
            isinstance(self.policy, nn.Module)
            and (at := device_of(self.policy))
            and at.type != "cpu"
        ):
            portable = copy.deepcopy(self.policy).cpu()  # a node without a GPU could not load it
            there = at.type if self._placement["resources"].get("GPU") else None
            for own in self._options:
                own.update(policy=portable, policy_device=own["policy_device"] or there)
        count = self.num_workers
        return RayPool(_Server, self._arguments, count, timeout, restarts, **self._placement)

    @property
    def _job(self) -> tuple[object, ...]:
        """Only this process writes to a buffer, so that a batch is in it once or not at all."""
        return self._steps, None, None

    def _share(self, buffer: object) -> None:
        if hasattr(buffer, "_feed_from"):
            buffer._feed_from(self)

    def next(self) -> TensorDictBase | None:
        with self._turn:
            limited = hasattr(self.replay_buffer, "_has_room")
            if limited and not self.closed and self._wants(self.frames):
                return super().next() if self.replay_buffer._has_room() else None
            return super().next()

    def _feed(self) -> bool:
        """Collect for a buffer that has no samples to give. False if there is no more to come."""
        with self._turn:
            if self.closed or not self._wants(self.frames):
                return False
            super().next()
            return True

    def _batch(self) -> TensorDictBase:
        self._pool.check()
        batch = self._from_each() if self._workers_share_a_batch else self._first_finished()
        if (buffer := self.replay_buffer) is not None:
            write = getattr(buffer, "_extend_now", buffer.extend)
            write(for_buffer(self._finished(batch), buffer))
        return batch

    def _from_each(self) -> TensorDictBase:
        while True:
            oldest = self._order_ahead()
            self._pool.wait(oldest)
            failed = [ticket for ticket in oldest if ticket.error is not None]
            if not failed:
                break
            self._replace(failed[0])
        taken = set(oldest)
        self._pending = deque(order for order in self._pending if order[0] not in taken)
        return self._gathered(oldest)

    def _order_ahead(self) -> list[Ticket]:
        """Give each worker all the orders that it may have, and return the oldest of each."""
        queues: list[list[Ticket]] = [[] for _ in range(self.num_workers)]
        for ticket, _ in self._pending:
            queues[ticket.worker.index].append(ticket)
        for index, queue in enumerate(queues):
            for ahead in range(len(queue), self.max_lag + 1):
                if self._wants(frames := self.frames + ahead * self.frames_per_batch):
                    self._order(index, frames < self.init_random_frames)
                    queue.append(self._pending[-1][0])
        return [queue[0] for queue in queues]

    def _replace(self, ticket: Ticket) -> None:
        worker, index = ticket.worker, ticket.worker.index
        self._in_vain[index] = self._in_vain.get(index, 0) + 1
        if self._only_losses and (worker.failure is None or self._in_vain[index] > _TRIES):
            self._pool.restarts_left = 0
        super()._replace(ticket)
        if self._workers_share_a_batch:  # its next part must follow the last that was given out
            self._pending = deque(order for order in self._pending if order[0].worker is not worker)

    def _outbox_of(self, ticket: Any) -> Memory:
        self._in_vain[ticket.worker.index] = 0
        return ticket.outbox

    def _ask_each(self, method: str, arguments: Sequence[tuple[Any, ...]]) -> list[Any]:
        self._pool.check()
        return super()._ask_each(method, arguments)

    def _send(self, weights: Mapping[str, Tensor]) -> None:
        """Nothing is waited for, unless weights of these names and shapes are new."""
        before, shapes = list(self._pool.news), {name: x.shape for name, x in weights.items()}
        self._publish(weights, self.policy_version + 1)
        if shapes != self._shapes:
            try:
                self._ask("describe")
            except BaseException as error:
                self._pool.news[:] = before
                raise getattr(error, "original", None) or error from None
            self._shapes = shapes

    def _keep(self, weights: Mapping[str, Tensor]) -> None:
        self._publish(weights, self.policy_version)

    def _publish(self, weights: Mapping[str, Tensor], version: int) -> None:
        label = pack(weights, tensors := Flat())
        self._pool.publish("load_weights", label, self._modes, version, tensors=tensors)


class _Server(Server):
    def outlast_sigterm(self) -> None:
        """Ray sends it to end an actor, and the driver's own does not reach one."""
