"""A trained policy, as `load_policy` gives it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from canter._devices import moved
from canter._errors import SpecError, UsageError
from canter._keys import Leaves, align, as_key, build, leaves
from canter._sources.evaluation import Deployed
from canter._sources.normalizers import NORMALIZERS, Statistics
from canter._sources.preprocessed import PREFIX
from canter._trees import State
from canter.data import Unbounded
from canter.deploy._normalizing import Normalization
from canter.deploy._pipeline import Pipeline
from canter.deploy._ports import Port, Ports
from canter.envs import ExplorationType, set_exploration_type
from canter.envs._acting import device_of


class Step(nn.Module):
    """One step on batches of the env's own arrays. `act` runs it, and so does an export."""

    def __init__(
        self, pipeline: Pipeline, ports: Ports, normalization: Normalization | None
    ) -> None:
        super().__init__()
        self.pipeline, self.env_ports, self.normalization = pipeline, ports, normalization
        added, precise = (normalization.added, normalization.precise) if normalization else ({}, ())
        read = [*pipeline.observations, *(normalization.dtypes if normalization else ())]
        self.reads = list(dict.fromkeys(added.get(path, path) for path in read))
        self.ports = [
            _in_float64(port) if port.path in precise else port
            for port in ports.observations
            if port.path in self.reads
        ]

    def run(self, tensordict: TensorDictBase) -> TensorDictBase:
        if self.normalization is None:
            return self.pipeline(tensordict)
        out = self.pipeline(self.normalization(tensordict))
        return tensordict.update(out.exclude(*self.normalization.dtypes))

    def forward(self, observation: Leaves, state: Leaves) -> tuple[Leaves, Leaves, Leaves]:
        """The actions, the next state, and all that the policy wrote."""
        entries = {port.path: port.inward(observation[port.path]) for port in self.ports}
        size = observation[self.ports[0].path].shape[:1]
        out = leaves(self.run(build(entries | state, size, self.env_ports.groups)))
        actions = {port.path: port.outward(out[port.path]) for port in self.env_ports.actions}
        return actions, {path[1:]: x for path, x in out.items() if path[0] == "next"}, out


def _in_float64(port: Port) -> Port:
    spec = Unbounded(port.spec.shape, dtype=torch.float64)
    return dataclasses.replace(port, dtype=np.dtype(np.float64), spec=spec)


class Policy(Deployed):
    """Called on a TensorDict, it writes actions. `act` takes and gives the env's own values."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self._step = step
        self.in_keys = [as_key(path) for path in step.reads]
        self.out_keys = [as_key(path) for path in step.pipeline.actions]
        self._state: Leaves = {}
        self.register_state_dict_post_hook(_as_in_the_file)
        self.register_load_state_dict_pre_hook(_as_in_the_module)

    @property
    def _trained(self) -> nn.Module:
        return self._step.pipeline.module

    def _after_normalizers(self) -> tuple[nn.Module, Statistics]:
        if (normalization := self._step.normalization) is None:
            return self, {}
        return Policy(
            Step(self._step.pipeline, self._step.env_ports, None)
        ), normalization.statistics

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not isinstance(tensordict, TensorDictBase):
            raise TypeError("the policy takes a TensorDict; for an env's own values, call its act")
        return self._step.run(tensordict)

    @torch.no_grad()
    def act(self, observation: object, info: Mapping[str, object] | None = None) -> Any:
        """The best action for an observation of the env, or for a batch from a vector env.

        `info` is needed if it holds the action mask. A policy with memory keeps it from call to
        call: `reset` it when an episode ends.
        """
        ports, device = self._step.ports, device_of(self)
        if [port.route for port in ports] == [("pixels",)] and isinstance(observation, np.ndarray):
            observation = {"pixels": observation}  # it is canter that puts Atari's frames in a Dict
        arrays = [port.read(observation, info) for port in ports]
        batches = {x.shape[: x.ndim - len(p.shape)] for p, x in zip(ports, arrays, strict=True)}
        if len(batches) > 1:
            raise SpecError(f"the observation's entries differ in their batch: {sorted(batches)}")
        (batch,) = batches
        count = batch[0] if batch else 1
        if any(len(x) != count for x in self._state.values()):
            raise UsageError("the policy remembers a batch of another size: call its reset() first")
        inputs = {
            port.path: moved(torch.from_numpy(array.reshape(count, *port.shape)), device)
            for port, array in zip(ports, arrays, strict=True)
        }
        state = {path: x.to(device) for path, x in self._state.items()}
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            actions, self._state, _ = self._step(inputs, state)
        return self._step.env_ports.action_of(
            {path: x.numpy(force=True).reshape(batch + x.shape[1:]) for path, x in actions.items()}
        )

    def reset(self, done: object = None) -> None:
        """Forget the episode: of every env, or of those where the booleans `done` are true."""
        if done is None:
            self._state = {}
        for path, x in self._state.items():
            rows = torch.as_tensor(done, device=x.device).reshape(-1)
            if rows.dtype != torch.bool or len(rows) != len(x):
                raise UsageError(f"done must hold a boolean for each of the {len(x)} envs")
            self._state[path] = x.masked_fill(align(rows, x), 0)


def _as_in_the_file(module: nn.Module, state: State, prefix: str, metadata: object) -> None:
    for name in [name for name in state if name.startswith(prefix)]:
        short = name.removeprefix(f"{prefix}_step.pipeline.").removeprefix("module.")
        state[prefix + short.removeprefix(f"{prefix}_step.normalization.")] = state.pop(name)


def _as_in_the_module(module: nn.Module, state: State, prefix: str, *others: object) -> None:
    found = {
        name.removeprefix(prefix): state.pop(name) for name in [*state] if name.startswith(prefix)
    }
    for name, value in found.items():
        part = "pipeline." if name.startswith(PREFIX) else "pipeline.module."
        state[
            f"{prefix}_step.{'normalization.' if name.startswith(NORMALIZERS) else part}{name}"
        ] = value
