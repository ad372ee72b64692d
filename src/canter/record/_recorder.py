"""A transform that films an env."""

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._errors import UsageError, nearest
from canter._keys import leaves, show
from canter.envs.transforms.base import Keys, Transform
from canter.record._video import as_bytes, grid
from canter.record.loggers import Logger


class VideoRecorder(Transform):
    """Keeps every `skip`th frame of `"pixels"`, or of `in_keys`, until `dump` logs them.

    Channels may come first or last. The envs of a batch are shown side by side. `center_crop`
    keeps a square of that size. The data is left as it is.

    >>> import os, tempfile
    >>> from canter.envs import GymEnv
    >>> from canter.record import CSVLogger, VideoRecorder
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     recorder = VideoRecorder(CSVLogger("trial", folder, "gif"), "swing")
    ...     _ = GymEnv("Pendulum-v1", from_pixels=True).append_transform(recorder).rollout(4)
    ...     recorder.dump()
    ...     os.listdir(f"{folder}/trial/videos")
    ['swing_0.gif']
    """

    _traceable = False

    def __init__(
        self,
        logger: Logger | None,
        tag: str | None,
        in_keys: Keys = None,
        skip: int | None = None,
        center_crop: int | None = None,
        *,
        fps: float | None = None,
    ) -> None:
        super().__init__(["pixels"] if in_keys is None else in_keys)
        self.skip = 1 if skip is None else skip
        if self.skip < 1 or len(self.in_keys) != 1:
            raise ValueError("a VideoRecorder takes one key, and a skip of at least 1")
        self.logger, self.tag, self.center_crop, self.fps = logger, tag, center_crop, fps
        self.obs: list[Tensor] = []  # uint8 [channels, height, width]
        self.count = self.iter = 0  # frames seen since the last dump, and dumps

    def _call(self, next_tensordict: TensorDictBase) -> TensorDictBase:
        if (image := next_tensordict.get(self.in_keys[0], None)) is None:
            keys = map("/".join, leaves(next_tensordict))
            raise UsageError(
                f"VideoRecorder needs {show(self.in_keys[0])}, which an env has with "
                f"from_pixels=True{nearest(str(self.in_keys[0]), keys)}"
            )
        self.count += 1
        if self.count % self.skip == 0:
            self.obs.append(self._frame(image, next_tensordict.ndim))
        return next_tensordict

    def _reset(
        self, tensordict: TensorDictBase, tensordict_reset: TensorDictBase
    ) -> TensorDictBase:
        """A reset of some envs has nothing to show of the others, so it is not filmed."""
        rows = tensordict.get("_reset", None)
        return self._call(tensordict_reset) if rows is None or rows.all() else tensordict_reset

    def _frame(self, image: Tensor, batch_dims: int) -> Tensor:
        shape = list(image.shape)
        if image.ndim - batch_dims == 2:
            image = image.unsqueeze(-3)
        elif image.ndim > 2 and image.shape[-1] in (1, 3):
            image = image.movedim(-1, -3)
        if image.ndim < 3:
            raise UsageError(f"{show(self.in_keys[0])} has shape {shape}, so it is no image")
        if image.shape[-3] not in (1, 3):  # a stack of grey frames, of which the last is the newest
            image = image[..., -1:, :, :]
        if (side := self.center_crop) is not None:
            top, left = (max(size - side, 0) // 2 for size in image.shape[-2:])
            image = image[..., top : top + side, left : left + side]
        return as_bytes(grid(image.detach().cpu().reshape(-1, *image.shape[-3:])))

    def dump(self, suffix: str | None = None, step: int | None = None) -> None:
        """Log the frames as one video, named by the tag and `suffix`, and forget them."""
        if self.obs and self.logger is not None:
            name = "_".join(part for part in (self.tag, suffix) if part) or "video"
            options = {} if self.fps is None else {"fps": self.fps}
            step = self.iter if step is None else step
            self.logger.log_video(
                name=name, video=torch.stack(self.obs)[None], step=step, **options
            )
        self.obs, self.count, self.iter = [], 0, self.iter + 1
