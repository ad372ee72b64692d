"""TorchRL's kind of trainer: a loss, an optimiser, and ops at named places. It is one update."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torch.optim import Optimizer

from canter._errors import UsageError, nearest
from canter._learner.learner import Learner
from canter._trees import Saved, State
from canter.record.loggers import Logger

PLACES = (
    *("setup", "batch_process", "pre_steps_log", "pre_optim_steps", "pre_epoch_log", "pre_epoch"),
    *("process_optim_batch", "process_loss", "optimizer", "post_loss", "post_optim"),
    *("post_optim_log", "post_epoch_log", "post_epoch", "post_steps", "post_steps_log", "shutdown"),
)


class Ops:
    """The optimiser's steps on each collected batch, with the ops among them."""

    def __init__(
        self,
        loss_module: nn.Module,
        optimizer: Optimizer | None,
        logger: Logger | None,
        *,
        steps: int,
        epochs: int,
        frame_skip: int,
        random_frames: int,
        clip_norm: float | None,
        clips_values: bool,
        log_interval: int,
    ) -> None:
        if steps < 1 or epochs < 1 or frame_skip < 1:
            raise UsageError("optim_steps_per_batch, num_epochs and frame_skip must be at least 1")
        self.loss_module, self.optimizer, self.logger = loss_module, optimizer, logger
        self.steps, self.epochs, self.frame_skip = steps, epochs, frame_skip
        self.random_frames, self.log_interval = random_frames, log_interval
        self.clip_norm, self.clips_values = clip_norm, clips_values and clip_norm is not None
        self.collected_frames = self.optim_count = 0
        self.shown: dict[str, float] = {}  # beside the progress bar
        self._ops: dict[str, list[Callable[..., Any]]] = {place: [] for place in PLACES}
        self._logged_at: dict[str, int] = {}
        self._metrics: dict[str, float] = {}

    def register(self, place: str, op: Callable[..., object], **keywords: object) -> None:
        if place not in self._ops:
            raise UsageError(f'there is no place "{place}" for an op{nearest(place, PLACES)}')
        self._ops[place].append(functools.partial(op, **keywords))

    def run(self, place: str, *arguments: object) -> None:
        for op in self._ops[place]:
            found = op(*arguments)
            if place.endswith("_log") and found is not None:
                self._log(found)

    def _processed(self, place: str, batch: TensorDictBase, *before: object) -> TensorDictBase:
        for op in self._ops[place]:
            batch = out if isinstance(out := op(*before, batch), TensorDictBase) else batch
        return batch

    def __call__(self, batch: TensorDictBase | None) -> dict[str, float]:
        if batch is None:
            raise UsageError("give the buffer to a ReplayBufferTrainer, and not to the collector")
        self._metrics = {}
        self.collected_frames += batch.numel() * self.frame_skip
        batch = self._processed("batch_process", batch)
        self.run("pre_steps_log", batch)
        if self.collected_frames > self.random_frames * self.frame_skip:
            self._optimize(batch)
        self.run("post_steps")
        self.run("post_steps_log", batch)
        return self._metrics

    def _optimize(self, batch: TensorDictBase) -> None:
        self.run("pre_optim_steps")
        found: list[TensorDictBase] = []
        for _ in range(self.epochs):
            self.run("pre_epoch_log", batch)
            epoch = self._processed("pre_epoch", batch)
            for _ in range(self.steps):
                try:
                    minibatch = self._processed("process_optim_batch", epoch)
                except StopIteration:  # a sampler's epoch is over
                    break
                found.append(self._step(minibatch))
                self.optim_count += 1
                self.run("post_loss", minibatch)
                self.run("post_optim")
                self.run("post_optim_log", minibatch)
            self.run("post_epoch_log", epoch)
            self.run("post_epoch")
        if found:
            names = [name for name, value in found[0].items() if value.ndim == 0]
            means = {
                name: torch.stack([own[name] for own in found]).float().mean() for name in names
            }
            self._log({"optim_steps": self.optim_count, **means})

    @functools.cached_property
    def _learner(self) -> Learner:
        assert self.optimizer is not None
        return Learner(self.loss_module, self.optimizer, max_grad_norm=self.clip_norm)

    def _step(self, minibatch: TensorDictBase) -> TensorDictBase:
        """Captured, unless an op has to see the loss's terms before the optimiser does."""
        own = self._ops["optimizer"]
        if self.optimizer is None and not own:
            raise UsageError('give the trainer an optimizer, or register an "optimizer" op')
        if not (own or self._ops["process_loss"] or self.clips_values):
            return self._learner.update(minibatch)
        terms = self._processed("process_loss", self.loss_module(minibatch), minibatch)
        for index, op in enumerate(own):
            op(terms, not self.clips_values, self.clip_norm, index)
        if self.optimizer is not None and not own:
            descend(self.optimizer, terms, not self.clips_values, self.clip_norm)
        return terms.detach()

    def _log(self, found: Mapping[Any, Any]) -> None:
        numbers = {str(k): float(x) for k, x in found.items() if k != "log_pbar" and x is not None}
        self._metrics |= numbers
        if found.get("log_pbar"):
            self.shown |= numbers
        now, interval = self.collected_frames, self.log_interval
        due = {
            k: x for k, x in numbers.items() if now - self._logged_at.get(k, -interval) >= interval
        }
        if self.logger is not None and due:
            self.logger.log_metrics(due, now)
        self._logged_at |= dict.fromkeys(due, now)

    def state_dict(self) -> State:
        return {
            "loss_module": self.loss_module.state_dict(),
            "optimizer": None if self.optimizer is None else self.optimizer.state_dict(),
            "counts": [self.collected_frames, self.optim_count],
            "logged_at": dict(self._logged_at),
        }

    def load_state_dict(self, state: Saved) -> None:
        self.loss_module.load_state_dict(state["loss_module"])
        if self.optimizer is not None:
            self.optimizer.load_state_dict(state["optimizer"])
        self.collected_frames, self.optim_count = state["counts"]
        self._logged_at = dict(state["logged_at"])


def descend(
    optimizer: Optimizer, terms: Mapping[str, Tensor], by_norm: bool, limit: float | None
) -> None:
    """One eager step on the sum of the terms whose names start with "loss"."""
    losses = [value for name, value in terms.items() if name.startswith("loss")]
    parameters = [weight for group in optimizer.param_groups for weight in group["params"]]
    optimizer.zero_grad()
    sum(losses[1:], losses[0]).backward(inputs=parameters, retain_graph=True)
    norm = limit if by_norm and limit is not None else float("inf")
    nn.utils.clip_grad_norm_(parameters, norm, error_if_nonfinite=True)
    if not by_norm and limit is not None:
        nn.utils.clip_grad_value_(parameters, limit)
    optimizer.step()
    optimizer.zero_grad()
