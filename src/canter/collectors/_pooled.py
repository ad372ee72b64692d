"""Running collectors in worker processes: their orders, their weights and their failures."""

import warnings
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from canter._errors import UsageError
from canter._keys import Leaves, build, groups, leaves, with_time
from canter._torchrl.keywords import ignores_tuning
from canter._trees import GivenOptions, Saved, State
from canter._workers.memory import Memory, Shared
from canter._workers.parcel import Label, joined, pack, unpack
from canter._workers.pool import DEFAULT_TIMEOUT, MAX_WORKERS, Pool
from canter._workers.supervision import BasePool, Ticket
from canter.collectors._worker import Server
from canter.collectors.base import BaseCollector, Weights, steps_for, weights_of
from canter.collectors.single import for_buffer, repays_capture
from canter.data.specs.base import Device
from canter.envs import ExplorationType, _inherit
from canter.envs._core import checked_seed, derive_seed
from canter.modules._modes import modes_of

_IDS_PER_LIFE = 2**40  # a worker that replaces another numbers its trajectories from the next block


class PooledCollector(BaseCollector):
    _workers_share_a_batch: bool

    @ignores_tuning("Collectors")
    def __init__(
        self,
        create_env_fn: Any,
        policy: Callable[..., Any] | None = None,
        *,
        num_workers: int | None = None,
        policy_factory: Callable[[], object] | Sequence[Callable[[], object]] | None = None,
        frames_per_batch: int,
        total_frames: int = -1,
        device: Any = None,
        storing_device: Device = None,
        env_device: Device | Sequence[Device] = None,
        policy_device: Device | Sequence[Device] = None,
        create_env_kwargs: object = None,
        max_frames_per_traj: int | None = None,
        init_random_frames: int | None = None,
        reset_at_each_iter: bool = False,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None = None,
        split_trajs: bool | None = None,
        exploration_type: ExplorationType = ExplorationType.RANDOM,
        update_at_each_batch: bool | None = None,
        cat_results: Literal["stack", 0, -1] | None = None,
        set_truncated: bool = False,
        replay_buffer: Any = None,
        compile_policy: bool | None = None,
        track_policy_version: bool = True,
        timeout: float = DEFAULT_TIMEOUT,
        restart_workers: int = 0,
    ) -> None:
        if storing_device is None and not isinstance(device, list | tuple):
            storing_device = device
        super().__init__(
            total_frames, init_random_frames, storing_device, postproc, split_trajs, replay_buffer
        )
        if num_workers is None and not isinstance(create_env_fn, list | tuple):
            raise TypeError("give a list of env functions, or one function and num_workers")
        count = len(create_env_fn) if num_workers is None else num_workers
        if not 1 <= count <= MAX_WORKERS:
            raise ValueError(
                f"the number of workers must be from 1 to {MAX_WORKERS:,}, got {count}"
            )
        if cat_results not in (None, "stack", 0, -1):
            raise ValueError(f'cat_results is "stack", 0 or -1, not {cat_results!r}')
        if policy is not None and policy_factory is not None:
            raise TypeError("give either policy or policy_factory")
        steps_for(frames_per_batch, 1)  # refuses a bad number before any process starts
        own = {
            "create_env_fn": create_env_fn,
            "create_env_kwargs": create_env_kwargs,
            "policy_factory": policy_factory,
            "env_device": device if env_device is None else env_device,
            "policy_device": device if policy_device is None else policy_device,
        }
        if compile_policy is None and not repays_capture(total_frames, count):
            compile_policy = False  # a worker does not know how long the run is
        common = {
            "policy": policy,
            "max_frames_per_traj": max_frames_per_traj,
            "reset_at_each_iter": reset_at_each_iter,
            "exploration_type": exploration_type,
            "set_truncated": set_truncated,
            "compile_policy": compile_policy,
            "track_policy_version": track_policy_version,
        }
        self._options = [common | _share_of(own, index, count) for index in range(count)]
        self.policy, self.num_workers = policy, count
        self.update_at_each_batch, self.cat_results = update_at_each_batch, cat_results
        self._has_factory, self._masked = policy_factory is not None, restart_workers > 0
        self._seed, self._env_seeded = int(torch.randint(2**31, ())), False
        self._lives = [0] * count
        self._last: list[Leaves | None] = [None] * count  # each worker's newest step
        self._pending: deque[tuple[Ticket, bool]] = deque()  # with whether its actions are random
        self._replaced: set[int] = set()  # workers that have yet to close the lost episodes
        self._begun = False
        self._modes: dict[str, bool] = {}  # the `training` flags that went with the weights
        _refuse_lazy(policy)
        self._remember(weights_of(policy))
        self._ordered = 0  # frames asked of the workers so far
        self._weights: Label | None = None
        self._pool = self._new_pool(timeout, restart_workers)
        with self._pool.closing_on_error():
            sizes = self._ask("describe")
            if len(set(sizes)) > 1:
                raise UsageError(f"the workers' envs must have one batch size, but have {sizes}")
            envs = sizes[0].numel() * (count if self._workers_share_a_batch else 1)
            self._steps = steps_for(frames_per_batch, envs)
            self.frames_per_batch = self._steps * envs
            if replay_buffer is not None:
                self._share(replay_buffer)
            self._ask("begin", *self._job)
        self._begun = True

    def _new_pool(self, timeout: float, restarts: int) -> BasePool:
        self._shared_weights = Shared()
        self._outboxes = [Shared() for _ in range(self.num_workers)]
        memories = [[outbox, self._shared_weights] for outbox in self._outboxes]
        return Pool(Server, self._arguments, memories, timeout, restarts)

    @property
    def _job(self) -> tuple[object, ...]:
        return (
            self._steps,
            self.replay_buffer,
            self.postproc if self.replay_buffer is not None else None,
        )

    def _share(self, buffer: Any) -> None:
        """Lay the buffer out in shared memory, after a batch that a throwaway worker collects."""
        outbox = Shared()
        pool = Pool(Server, self._arguments, [[outbox]], self._pool.timeout, 0)
        try:
            worker = pool.workers[0]
            calls = [
                worker.submit("begin", self._steps, None, None),
                worker.submit("collect", False, None),
            ]
            label, size, extra_dims = pool.results(calls)[1]
            example = self._finished(
                with_time(build(unpack(label, outbox), size, extra_dims).clone())
            )
        finally:
            pool.close()
        buffer.share(for_buffer(example, buffer))

    def _arguments(self, index: int) -> tuple[object, ...]:
        ids = ((self._lives[index] * _IDS_PER_LIFE * self.num_workers) + index, self.num_workers)
        seed = self._seed_of(index)
        return _inherit.settings(), seed, ids, self._masked, self._options[index]

    def _seed_of(self, index: int) -> int:
        return derive_seed(self._seed, index + self._lives[index] * self.num_workers)

    def _ask(self, method: str, *arguments: object) -> list[Any]:
        return self._ask_each(method, [arguments] * self.num_workers)

    def _ask_each(self, method: str, arguments: Sequence[tuple[object, ...]]) -> list[Any]:
        """Call every worker, once it has finished any batch that it is collecting."""
        return self._pool.ask(
            lambda worker: worker.submit(method, *arguments[worker.index]),
            self._replace if self._begun else None,
        )

    def _order(self, index: int, random: bool) -> None:
        unfinished = self._last[index] if index in self._replaced else None
        self._replaced.discard(index)
        self._pending.append(
            (self._pool.workers[index].submit("collect", random, unfinished), random)
        )

    def _idle(self) -> list[int]:
        busy = {ticket.worker.index for ticket, _ in self._pending}
        return [index for index in range(self.num_workers) if index not in busy]

    def _await(self, *, first: bool) -> list[Ticket]:
        """Wait for all the batches on order, or for one. Failed workers are replaced on the way."""
        while True:
            self._pool.drain()
            self._pool.wait([ticket for ticket, _ in self._pending], first=first)
            failed = next((order for order in self._pending if order[0].error is not None), None)
            if failed is None:
                break
            self._pending.remove(failed)
            ticket, random = failed
            if ticket.worker in self._pool.workers:
                self._replace(ticket)
            self._order(ticket.worker.index, random)
        done = [order for order in self._pending if order[0].done][: 1 if first else None]
        for order in done:
            self._pending.remove(order)
        return [ticket for ticket, _ in done]

    def _replace(self, ticket: Ticket) -> None:
        index = ticket.worker.index
        self._lives[index] += 1
        self.closed = not self._pool.restarts_left
        worker = self._pool.replace(ticket, self._arguments(index))
        with self._pool.closing_on_error():
            calls = [worker.submit("begin", *self._job)]
            if self._env_seeded:
                calls.append(worker.submit("set_seed", self._seed_of(index)))
            if self._weights is not None:
                calls.append(
                    worker.submit("load_weights", self._weights, self._modes, self.policy_version)
                )
            self._pool.prepare(calls)
        self._replaced.add(index)

    def _opened(self, ticket: Ticket) -> TensorDictBase:
        """A view of a worker's batch, good until it is told to collect again."""
        label, size, extra_dims = ticket.value
        batch = build(unpack(label, self._outbox_of(ticket)), size, extra_dims)
        if self._masked:
            self._last[ticket.worker.index] = leaves(batch[..., -1:].clone())
        return batch

    def _outbox_of(self, ticket: Ticket) -> Memory:
        return self._outboxes[ticket.worker.index]

    def _gathered(self, tickets: Sequence[Ticket]) -> TensorDictBase:
        """One batch from a part of each worker's."""
        parts = [self._opened(t) for t in sorted(tickets, key=lambda ticket: ticket.worker.index)]
        if self.cat_results in (0, -1):
            return _joined(parts, self.cat_results % parts[0].ndim)
        return _joined([part.unsqueeze(0) for part in parts], 0)

    def _first_finished(self) -> TensorDictBase:
        self._keep_busy()
        batch = _joined([self._opened(*self._await(first=True))], 0)
        self._keep_busy()
        return batch

    def _keep_busy(self) -> None:
        for index in self._idle():
            if self._wants(self._ordered):
                self._order(index, self._ordered < self.init_random_frames)
                self._ordered += self.frames_per_batch

    def next(self) -> TensorDictBase | None:
        if not self.closed and (self.update_at_each_batch or self._policy_has_changed()):
            self.update_policy_weights_()
        return super().next()

    def _remember(self, weights: Mapping[str, Tensor]) -> None:
        """Keep what the policy is like now, to tell later whether the workers are behind it."""
        followed = weights if self.update_at_each_batch is None else {}
        self._followed = {name: x.detach().clone() for name, x in followed.items()}
        self._followed_modes = modes_of(self.policy) if isinstance(self.policy, nn.Module) else {}

    def _policy_has_changed(self) -> bool:
        if self.update_at_each_batch is not None or self.policy is None:
            return False
        if isinstance(self.policy, nn.Module) and modes_of(self.policy) != self._followed_modes:
            return True
        now = weights_of(self.policy)
        return not all(
            x.to(now[name].device).equal(now[name]) for name, x in self._followed.items()
        )

    def update_policy_weights_(self, policy_or_weights: Weights = None) -> None:
        """Send parameters and buffers to every worker, and return when all of them have them.

        They come from a module, a TensorDict or a state dict, and by default from `policy`.
        """
        source = self.policy if policy_or_weights is None else policy_or_weights
        if source is None and self._has_factory:
            raise UsageError("the policy came from policy_factory: pass the new weights")
        if self.closed:
            raise UsageError("the collector has been shut down")
        if isinstance(source, nn.Module):
            self._modes = modes_of(source)
        self._send(weights_of(source))
        self._remember(weights_of(self.policy))
        self.policy_version += 1

    def _send(self, weights: Mapping[str, Tensor]) -> None:
        """Give the workers the next version."""
        pool, collecting = self._pool, {ticket for ticket, _ in self._pending}
        # Ctrl-C may have left a worker reading the weights that are about to be overwritten.
        while behind := [t for w in pool.workers for t in w.open.values() if t not in collecting]:
            pool.wait(behind, first=True)
        label, self._weights = pack(weights, self._shared_weights), None
        tickets = [
            w.submit("load_weights", label, self._modes, self.policy_version + 1)
            for w in pool.workers
        ]
        while waiting := [ticket for ticket in tickets if not ticket.done]:
            pool.wait(waiting, first=True)
        # A worker that is lost here is replaced, or reported, when its next batch is due.
        for ticket in tickets:
            if ticket.error is not None and ticket.worker.failure is None:
                raise ticket.error.original or ticket.error
            if ticket.error is not None and not pool.restarts_left:
                self.shutdown()
                raise ticket.error
        self._weights = label

    def _keep(self, weights: Mapping[str, Tensor]) -> None:
        """Hold the weights that the workers have now, for any that replace them."""
        self._weights = pack(weights, self._shared_weights)

    def set_seed(self, seed: int) -> int:
        """Give each worker's env and policy a seed of their own. New episodes start."""
        self._seed, self._env_seeded = checked_seed(seed), True
        self._ask_each("set_seed", [(self._seed_of(index),) for index in range(self.num_workers)])
        return derive_seed(self._seed, 2**32)

    def reset(self) -> None:
        """Let the batches that are started from now on begin new episodes."""
        self._ask("reset")

    def shutdown(self) -> None:
        self._pool.close()
        super().shutdown()

    def state_dict(self) -> State:
        """Each worker's env, weights and random state. Batches not yet given out are not in it."""
        return {
            "frames": self.frames,
            "policy_version": self.policy_version,
            "lives": list(self._lives),
            "in_step": not self._pending,
            "workers": self._ask("state_dict"),
        }

    def load_state_dict(self, state: Saved) -> None:
        if len(state["workers"]) != self.num_workers:
            raise UsageError(
                f"the state is of {len(state['workers'])} workers, not {self.num_workers}"
            )
        answers = self._ask_each("load_state_dict", [(own,) for own in state["workers"]])
        messages = [message for _, own in answers for message in own]
        if not state["in_step"]:
            messages.append("batches were under way at the save, so collection starts new episodes")
        for message in dict.fromkeys(messages):
            warnings.warn(message, stacklevel=2)
        self._pending.clear()
        self._last, self._lives = [None] * self.num_workers, list(state["lives"])
        self.frames = self._ordered = state["frames"]
        self.policy_version = state["policy_version"]
        self._keep(state["workers"][0]["weights"])
        self._remember(state["workers"][0]["weights"])
        self._lost_episodes = not state["in_step"] or any(lost for lost, _ in answers)
        if self._lost_episodes:
            self.reset()

    def _outlast_sigterm(self) -> None:
        self._ask("outlast_sigterm")

    def _timings(self) -> dict[str, float]:
        """The seconds that a worker has spent collecting, on average, by activity."""
        answers = self._ask("timings")
        names = {name for own in answers for name in own} - {"other"}
        return {name: sum(own.get(name, 0) for own in answers) / len(answers) for name in names}


def _refuse_lazy(policy: object) -> None:
    if any(map(nn.parameter.is_lazy, weights_of(policy).values())):
        raise UsageError(
            "the policy has lazy layers: call it once, so that all workers start alike"
        )


def _joined(parts: list[TensorDictBase], dim: int) -> TensorDictBase:
    """A copy of the workers' batches as one."""
    entries, size = [leaves(part) for part in parts], list(parts[0].shape)
    if any(own.keys() != entries[0].keys() for own in entries):
        raise UsageError("the workers' batches have different keys")
    size[dim] *= len(parts)
    out = {path: joined([own[path] for own in entries], dim) for path in entries[0]}
    return with_time(build(out, size, groups(parts[0])))


def _share_of(options: GivenOptions, index: int, count: int) -> dict[str, Any]:
    """The options of one worker, from values that are either shared or listed for each."""
    for name, value in options.items():
        if isinstance(value, list | tuple) and len(value) != count:
            raise ValueError(f"{name} has {len(value)} entries for {count} workers")
    return {
        k: value[index] if isinstance(value, list | tuple) else value
        for k, value in options.items()
    }
