"""What the data sources share that draw minibatches from stored frames."""

import inspect
from collections.abc import Iterator
from typing import SupportsFloat

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError
from canter._keys import STACK, Leaves, build, leaves
from canter._learner.coverage import check_phases
from canter.algorithms._data.acting import EnvData
from canter.algorithms._data.modes import in_training_mode, set_to_eval
from canter.algorithms._state import learners_in
from canter.algorithms.base import metrics_of, stacked
from canter.data import PrioritizedSampler, TensorDictReplayBuffer
from canter.modules import set_recurrent_mode

_SAMPLE_BYTES = 2**22  # of observations, in the minibatches that are drawn together
_MINIBATCHES = 32  # the most that are drawn together, and so from the same priorities


class SampledData(EnvData):
    """A subclass sets `replay`, and calls `_make_updates`."""

    replay: TensorDictReplayBuffer

    def start(self) -> None:
        (algorithm,) = self.algorithms
        self._trainable = set_to_eval(self._modules)
        self._takes_stacks = isinstance(inspect.getattr_static(algorithm, "update"), stacked)
        self._unchecked = learners_in(algorithm) if self.config.loss is not None else []
        self._rows: int = dict(algorithm.config)["minibatch_size"]
        specs = algorithm.specs.observations.values()
        size = 2 * self._rows * sum(x.shape.numel() * x.dtype.itemsize for x in specs)
        self._at_once = min(max(_SAMPLE_BYTES // size, 1), _MINIBATCHES)
        super().start()

    def _adapted(self, entries: Leaves) -> Leaves:
        """A sample as the algorithm takes it."""
        return entries

    def _make_updates(self, due: int) -> dict[str, SupportsFloat]:
        """Returns the metrics of the last minibatches that were drawn together."""
        metrics: dict[str, SupportsFloat] = {}
        is_prioritized = isinstance(self.replay.sampler, PrioritizedSampler)
        with (
            set_recurrent_mode(True if self.config.sequence_steps else None),
            in_training_mode(self._trainable),
        ):
            for done in range(0, due, self._at_once):
                count = min(due - done, self._at_once)
                sample = self.replay.sample(count * self._rows)
                errors = []
                for batch in self._minibatches(sample, count):
                    metrics |= metrics_of(self.algorithms[0].update(batch))
                    errors += [batch.get("td_error", None)] if is_prioritized else []
                if is_prioritized:
                    self._update_priorities(sample, errors)
        return metrics

    def _minibatches(self, sample: TensorDictBase, count: int) -> Iterator[TensorDictBase]:
        """Each of the `count` that `sample` holds, or one stack of them all."""
        device = self.config.device
        entries = self._adapted(leaves(sample if device == "cpu" else sample.to(device)))
        while self._unchecked:
            if len((learner := self._unchecked.pop()).phases) > 1:
                check_phases(learner.loss, learner.phases, build(entries, sample.shape), self.name)
        size = (count, len(sample) // count, *sample.shape[1:])
        entries = {path: x.reshape(size[:2] + x.shape[1:]) for path, x in entries.items()}
        if self._takes_stacks:
            yield build(entries, size, names=[STACK, *[None] * sample.ndim])
            return
        for index in range(count):
            yield build({path: x[index] for path, x in entries.items()}, size[1:])

    def _update_priorities(self, sample: TensorDictBase, errors: list[Tensor]) -> None:
        if any(error is None for error in errors):
            raise UsageError(
                'priorities need the loss to write "td_error" into the very batch that it is '
                "given, and not into a copy"
            )
        joined = torch.cat([error.flatten() for error in errors]).reshape(*sample.shape, -1)
        self.replay.update_tensordict_priority(sample.set("td_error", joined.to(sample.device)))
