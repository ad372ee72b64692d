"""What `Trainer` has when it is made of a collector, a loss and an optimiser."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from canter._errors import UsageError
from canter._storage.generators import random_state, seed_all
from canter.algorithms._state import is_stateful
from canter.algorithms.base import Stateful
from canter.checkpoint import Checkpoint
from canter.collectors.base import BaseCollector
from canter.record.loggers import Logger
from canter.trainers._loop import Loop
from canter.trainers._ops import Ops

Place = str | os.PathLike[str]


class OpLoop(Loop):
    _ops: Ops | None = None

    def _open_ops(
        self,
        *,
        collector: BaseCollector,
        total_frames: int,
        frame_skip: int,
        optim_steps_per_batch: int,
        loss_module: nn.Module,
        optimizer: Optimizer | None = None,
        logger: Logger | None = None,
        clip_grad_norm: bool = True,
        clip_norm: float | None = None,
        progress_bar: bool = True,
        seed: int | None = None,
        save_trainer_interval: int = 10_000,
        log_interval: int = 10_000,
        save_trainer_file: Place | None = None,
        num_epochs: int = 1,
    ) -> None:
        self._ops = Ops(
            loss_module,
            optimizer,
            logger,
            steps=optim_steps_per_batch,
            epochs=num_epochs,
            frame_skip=frame_skip,
            random_frames=collector.init_random_frames,
            clip_norm=clip_norm,
            clips_values=not clip_grad_norm,
            log_interval=log_interval,
        )
        Loop.__init__(self, collector, self._ops, {"ops": self._ops})
        self.loss_module, self.optimizer, self.logger = loss_module, optimizer, logger
        self.total_frames, self.progress_bar = total_frames, progress_bar
        self.save_trainer_file = save_trainer_file
        if seed is not None:
            seed_all(seed)
            collector.set_seed(seed)
        self._has_trained = False
        if save_trainer_file is not None:
            every = max(save_trainer_interval // frame_skip, 1)
            self.add_hook("update", OpLoop.save_trainer, every=every)
            self.add_hook("end", OpLoop.save_trainer)

    @property
    def _own_ops(self) -> Ops:
        if self._ops is None:
            raise UsageError("ops are for a trainer that was given a loss_module: use add_hook")
        return self._ops

    @property
    def collected_frames(self) -> int:
        """The frames so far, each counted `frame_skip` times."""
        return self.frames if self._ops is None else self._ops.collected_frames

    def register_op(self, dest: str, op: Callable[..., object], **kwargs: object) -> None:
        """Call `op`, with `kwargs`, at the place `dest` of each batch's work.

        If `op` has a state, or is a method of something that has, that is saved with the trainer.
        """
        self._own_ops.register(dest, op, **kwargs)
        owner: Any = getattr(op, "__self__", op)
        if is_stateful(owner) and not any(owner is x for x in (self, *self._parts.values())):
            self.register_module(f"{dest} op {len(self._parts)}", owner)

    def register_module(self, module_name: str, module: Stateful) -> None:
        """Save `module`'s state with the trainer's."""
        if self._parts.setdefault(module_name, module) is not module:
            raise UsageError(f'the trainer already has a module "{module_name}"')

    def save_trainer(self, force_save: bool = True) -> None:
        """Write all state to `save_trainer_file`, as a `Checkpoint`."""
        if self.save_trainer_file is None:
            raise UsageError("give the trainer a save_trainer_file")
        Checkpoint(format="archive", trainer=self).save(self.save_trainer_file)

    def load_from_file(self, file: Place) -> "OpLoop":
        """Go back to what `save_trainer` wrote, once the same ops have been registered."""
        Checkpoint(trainer=self).load(file)
        self._has_trained = True
        return self

    def shutdown(self) -> None:
        """`close`, after the ops for "shutdown"."""
        if self._ops is not None and not self.collector.closed:
            self._ops.run("shutdown")
        self.close()

    def _train_with_ops(self) -> dict[str, float]:
        ops = self._own_ops
        if not self._has_trained:  # a script draws its weights, and seeds, after making a trainer
            self._random, self._has_trained = random_state(), True
        if ops.collected_frames >= self.total_frames:
            return self.metrics
        ops.run("setup")
        with _bar(self.total_frames if self.progress_bar else None) as self._draw_bar:
            return self._loop()

    def _should_stop(self) -> bool:
        if self._ops is not None:
            self._draw_bar(self._ops)
            return self._stopping or self._ops.collected_frames >= self.total_frames
        return self._stopping


@contextlib.contextmanager
def _bar(total: int | None) -> Iterator[Callable[[Ops], None]]:
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), disable=total is None) as bar:
        task = bar.add_task("", total=total)

        def draw(ops: Ops) -> None:
            text = "  ".join(f"{name} {value:.4g}" for name, value in ops.shown.items())
            bar.update(task, completed=ops.collected_frames, description=escape(text))

        yield draw
