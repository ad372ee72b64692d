"""A collector inside a worker process."""

import signal
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._clock import CLOCK, counted_as
from canter._keys import MASK, Leaves, build, groups, leaves
from canter._storage.generators import random_state, seed_all, set_random_state
from canter._trees import GivenOptions, Saved, State
from canter._workers.parcel import Label, pack, unpack
from canter._workers.serve import Host
from canter.collectors.base import load_weights, weights_of
from canter.collectors.single import Collector
from canter.envs import EnvBase, EnvCreator, _inherit
from canter.modules._modes import set_modes


class Server:
    """Its memories are an outbox for batches, and the weights that all workers read."""

    def __init__(
        self,
        host: Host,
        settings: _inherit.Settings,
        seed: int,
        ids: tuple[int, int],
        masked: bool,
        options: GivenOptions,
    ) -> None:
        _inherit.adopt(settings)
        seed_all(seed)
        self.host, self.masked = host, masked
        options = dict(options)
        env, arguments = options.pop("create_env_fn"), options.pop("create_env_kwargs")
        env = env if isinstance(env, EnvBase) and not arguments else EnvCreator(env, arguments)()
        # The parent sets the length of a batch once it knows every worker's batch size.
        self.collector = collector = Collector(
            env, frames_per_batch=env.batch_size.numel(), **options
        )
        collector._next_id, collector._id_stride = ids
        collector._stream.path.lends = True  # each batch is copied out at once
        collector._between = host.beat
        collector._on_compiling = host.be_patient
        self.close = collector.shutdown

    def describe(self) -> torch.Size:
        return self.collector.env.batch_size

    def begin(
        self,
        steps: int,
        buffer: object,
        postproc: Callable[[TensorDictBase], TensorDictBase] | None,
    ) -> None:
        self.collector._steps = steps
        self.collector.replay_buffer, self.collector.postproc = buffer, postproc

    @counted_as("env")
    def collect(self, random: bool, unfinished: Leaves | None) -> tuple[Any, ...]:
        """Pack one batch. `unfinished` is the last step of the worker that this one replaces."""
        collector = self.collector
        steps = collector._steps - (unfinished is not None)
        batch = collector._collect(max(steps, 1), random)
        if self.masked and batch.get(MASK, None) is None:
            batch.set(MASK, torch.ones(batch.shape, dtype=torch.bool, device=batch.device))
        if unfinished is not None:
            batch = torch.cat([self._closing(unfinished, batch), batch[..., :steps]], -1)
            if not steps:
                collector.reset()
        if collector.replay_buffer is not None:
            collector._store(batch.copy())
            batch = batch[..., -1:]
        return pack(leaves(batch), self.host.memories[0]), batch.batch_size, groups(batch)

    def _closing(self, last: Leaves, like: TensorDictBase) -> TensorDictBase:
        """A row of padding that follows `last`, and truncates the episodes that it left open."""
        layout = self.collector.env._step_layout
        row = last | {path: last["next", *path] for path in layout.carried}
        row[MASK] = torch.zeros_like(last[MASK])
        for path in layout.rewards:
            row["next", *path] = torch.zeros_like(last["next", *path])
        for group in layout.flag_groups:
            done, truncated = (("next", *group, name) for name in ("done", "truncated"))
            row[truncated], row[done] = last[truncated] | ~last[done], torch.ones_like(last[done])
        out = build(row, (*like.shape[:-1], 1), groups(like)).to(like.device)
        out.names = like.names
        return out

    def load_weights(self, label: Label, modes: Mapping[str, bool], version: int) -> None:
        """This runs between two steps, so no action comes from half-written weights."""
        if label[1]:
            load_weights(self.collector.policy, unpack(label, self.host.memories[1]))
        if isinstance(policy := self.collector.policy, torch.nn.Module):
            set_modes(policy, modes)
        self.collector.policy_version = version

    def set_seed(self, seed: int) -> None:
        seed_all(seed)
        self.collector.set_seed(seed)

    def reset(self) -> None:
        self.collector.reset()

    def timings(self) -> dict[str, float]:
        return CLOCK.read()

    def outlast_sigterm(self) -> None:
        """A scheduler sends it to every process, and the parent needs this one to save."""
        signal.signal(signal.SIGTERM, lambda *_: None)

    def state_dict(self) -> State:
        weights: dict[str, Tensor] = weights_of(self.collector.policy)
        return {
            "collector": self.collector.state_dict(),
            "random": random_state(),
            "weights": {name: value.detach().cpu() for name, value in weights.items()},
        }

    def load_state_dict(self, state: Saved) -> tuple[bool, list[str]]:
        """Returns whether episodes were lost, and the warnings, for the parent to give."""
        with warnings.catch_warnings(record=True) as caught:
            self.collector.load_state_dict(state["collector"])
        load_weights(self.collector.policy, state["weights"])
        set_random_state(state["random"])
        return self.collector._lost_episodes, [str(warning.message) for warning in caught]
