"""Transforms for pixels. They take `"pixels"` by default."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from canter._errors import SpecError
from canter.data import Bounded, Unbounded
from canter.data.specs import TensorSpec
from canter.envs.transforms._rewrite import Rewrite, bounds
from canter.envs.transforms.base import Keys


class _OnPixels(Rewrite):
    def __init__(self, in_keys: Keys = None, out_keys: Keys = None) -> None:
        super().__init__(["pixels"] if in_keys is None else in_keys, out_keys)

    def _refuse(self, image: Tensor, expected: str) -> SpecError:
        name = type(self).__name__
        return SpecError(f"{name} takes images shaped {expected}, but got {list(image.shape)}")


class ToTensorImage(_OnPixels):
    """Turns [height, width, channels] into floats shaped [channels, height, width].

    Integers are divided by 255, unless `from_int` is False.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import ToTensorImage
    >>> image = TensorDict(pixels=torch.full((8, 6, 3), 255, dtype=torch.uint8))
    >>> ToTensorImage()(image)["pixels"].mean((1, 2))
    tensor([1., 1., 1.])
    """

    def __init__(
        self,
        from_int: bool | None = None,
        unsqueeze: bool = False,
        dtype: torch.dtype | None = None,
        *,
        in_keys: Keys = None,
        out_keys: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.from_int, self.unsqueeze = from_int, unsqueeze
        self.dtype = dtype or torch.get_default_dtype()

    def _apply_transform(self, obs: Tensor) -> Tensor:
        if obs.ndim < 3:
            raise self._refuse(obs, "[..., height, width, channels]")
        image = obs.movedim(-1, -3)
        if not obs.is_floating_point() if self.from_int is None else self.from_int:
            image = image / 255
        image = image.to(self.dtype)
        return image.unsqueeze(0) if self.unsqueeze and image.ndim == 3 else image


class GrayScale(_OnPixels):
    """Turns three colour channels into one of brightness (ITU-R BT.601).

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import GrayScale
    >>> GrayScale()(TensorDict(pixels=torch.zeros(3, 8, 6)))["pixels"].shape
    torch.Size([1, 8, 6])
    """

    def _apply_transform(self, obs: Tensor) -> Tensor:
        if obs.shape[-3:-2] != (3,):
            raise self._refuse(obs, "[..., 3, height, width], as ToTensorImage makes them")
        red, green, blue = obs.split(1, -3)
        return (0.2989 * red + 0.587 * green + 0.114 * blue).to(obs.dtype)


class CenterCrop(_OnPixels):
    """Keeps the middle `w` by `h` of the last two dimensions.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import CenterCrop
    >>> CenterCrop(1, 2)(TensorDict(pixels=torch.arange(12).reshape(3, 4)))["pixels"]
    tensor([[5, 6]])
    """

    def __init__(
        self, w: int, h: int | None = None, in_keys: Keys = None, out_keys: Keys = None
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.w, self.h = w, w if h is None else h
        if min(self.w, self.h) < 1:
            raise ValueError(f"the crop must be at least 1 by 1, got {self.w} by {self.h}")

    def _apply_transform(self, obs: Tensor) -> Tensor:
        if obs.ndim < 2 or obs.shape[-2] < self.w or obs.shape[-1] < self.h:
            raise self._refuse(obs, f"[..., {self.w} or more, {self.h} or more]")
        top, left = round((obs.shape[-2] - self.w) / 2), round((obs.shape[-1] - self.h) / 2)
        return obs[..., top : top + self.w, left : left + self.h]


class Resize(_OnPixels):
    """Resizes the last two dimensions to `w` by `h`, with antialiasing where the mode has it.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import Resize
    >>> Resize(4)(TensorDict(pixels=torch.zeros(3, 8, 6)))["pixels"].shape
    torch.Size([3, 4, 4])
    """

    def __init__(
        self,
        w: int,
        h: int | None = None,
        interpolation: str = "bilinear",
        in_keys: Keys = None,
        out_keys: Keys = None,
    ) -> None:
        super().__init__(in_keys, out_keys)
        self.w, self.h, self.interpolation = w, w if h is None else h, interpolation
        if interpolation not in ("nearest", "bilinear", "bicubic", "area"):
            raise ValueError(
                f"interpolation is nearest, bilinear, bicubic or area, not {interpolation}"
            )
        if min(self.w, self.h) < 1:
            raise ValueError(f"the new size must be at least 1 by 1, got {self.w} by {self.h}")

    def _apply_transform(self, obs: Tensor) -> Tensor:
        if obs.ndim < 2:
            raise self._refuse(obs, "[..., height, width]")
        planes = obs.reshape(1, -1, *obs.shape[-2:])
        smooth = self.interpolation in ("bilinear", "bicubic")
        out = interpolate(
            planes if obs.is_floating_point() else planes.float(),
            (self.w, self.h),
            mode=self.interpolation,
            antialias=smooth,
        )
        if smooth:  # rounding, and a cubic's overshoot, must not leave the image's own range
            out = out.clamp(planes.amin((2, 3), True), planes.amax((2, 3), True))
        out = out if obs.is_floating_point() else out.round().to(obs.dtype)
        return out.reshape(*obs.shape[:-2], self.w, self.h)

    def _spec_of(self, spec: TensorSpec) -> TensorSpec:
        shape = self._apply_transform(spec.zero()).shape
        if (limits := bounds(spec)) is None:
            return Unbounded(shape, spec.device, spec.dtype)
        return Bounded(limits[0].min(), limits[1].max(), shape, spec.device, spec.dtype)
