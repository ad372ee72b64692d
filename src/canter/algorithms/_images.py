"""Which observations are images, how their dimensions are laid out, and their network."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d

from canter._errors import UsageError
from canter._keys import Path, show
from canter.data import Binary, Bounded, Unbounded
from canter.data.specs import TensorSpec
from canter.modules import ConvNet

# The setting: "auto", "flat" or letters such as "THWC", for all observations or by their names.
# "v1" is the rule of the runs that were saved without it.
ImageLayout: TypeAlias = str | dict[str, str]
Specs: TypeAlias = Mapping[Path, TensorSpec]

_MIN_SIDE = 8
_MAX_BOARD = 16
_MAX_SIDE = 96  # larger images are shrunk to 84 by 84
_MAX_ASPECT = 8  # bytes in a narrower table may be a stack of vectors


def image_layouts(specs: Specs, agent_dims: int, setting: ImageLayout) -> dict[Path, str | None]:
    """A letter for each dimension of each image, or None where its shape does not tell."""
    found: dict[Path, str | None] = {}
    for path, spec in specs.items():
        shape = spec.shape[agent_dims:]
        stated = setting if isinstance(setting, str) else setting.get(".".join(path), "auto")
        if stated == "v1":
            if _has_pixels(spec, len(shape), (1,)) and len(shape) < 4 and _is_large(shape):
                found[path] = "HW" if len(shape) == 2 else "HWC" if shape[2] < shape[0] else "CHW"
        elif _fits(stated, spec, agent_dims):
            found[path] = stated
        elif stated != "flat" and _is_picture(spec, shape):
            found[path] = _inferred(shape)
    return found


def _has_pixels(spec: TensorSpec, dims: int, brightest: Sequence[int]) -> bool:
    """Bytes in two dimensions or more, or numbers from 0 to one of `brightest` in three or more."""
    if spec.dtype == torch.uint8:
        return isinstance(spec, Bounded | Unbounded) and dims >= 2
    if not isinstance(spec, Bounded) or dims < 3 or not (spec.low == 0).all():
        return False
    return any((spec.high.double() == high).all() for high in brightest)


def _is_picture(spec: TensorSpec, shape: torch.Size) -> bool:
    if isinstance(spec, Binary):  # planes of a board; flags in any other shape stay flat
        return len(shape) >= 3 and _inferred(shape) is not None
    return _has_pixels(spec, len(shape), (1, 255)) and _is_large(shape)


def is_board(shape: torch.Size, layout: str | None) -> bool:
    """Whether each pixel of an image is likely to be a cell of its own."""
    sides = (size for size, letter in zip(shape, layout or "", strict=False) if letter in "HW")
    return layout is not None and max(sides) <= _MAX_BOARD


def _is_large(shape: torch.Size) -> bool:
    return sorted(shape)[-2] >= _MIN_SIDE


def _fits(letters: str, spec: TensorSpec, agent_dims: int) -> bool:
    is_numeric = isinstance(spec, Bounded | Unbounded | Binary)
    return letters.isupper() and is_numeric and len(letters) == spec.ndim - agent_dims


def _inferred(shape: torch.Size) -> str | None:
    """H and W are neighbours that stand out from all the other dimensions."""
    if len(shape) == 2:
        return "HW" if max(shape) < _MAX_ASPECT * min(shape) else None
    for first in range(len(shape) - 1):
        height, width = shape[first : first + 2]
        side, other = min(height, width), max(shape[:first] + shape[first + 2 :])
        stands_out = other < _MIN_SIDE or 2 * other <= side or other < height == width
        if side >= _MIN_SIDE and stands_out:
            return "C" * first + "HW" + "C" * (len(shape) - first - 2)
    return None


def ambiguous(path: Path, shape: torch.Size) -> UsageError:
    leading = "T" * (len(shape) - 3)
    examples = "HW" if len(shape) == 2 else f"{leading}HWC or {leading}CHW"
    return UsageError(
        f"cannot tell which dimensions of the observation {show(path)}, {list(shape)}, are an "
        f"image's height and width: give a letter for each, as in image_layout={examples}, "
        "or image_layout=flat if it is no image"
    )


def check_layout(setting: ImageLayout, groups: Sequence[tuple[Specs, int]]) -> None:
    """Refuse a layout that is misspelt, or that no observation has the dimensions for."""
    known = {
        ".".join(path): (spec, agent_dims)
        for specs, agent_dims in groups
        for path, spec in specs.items()
    }
    named = {None: setting} if isinstance(setting, str) else setting
    for name, letters in named.items():
        is_word = letters in ("auto", "flat", "v1")
        if not is_word and re.sub("[CT]", "", letters) not in ("HW", "WH"):
            raise UsageError(
                f"image_layout cannot be {letters!r}: it is auto, flat, or a letter for each "
                "dimension, with one H, one W, and C or T for the others, as in THWC"
            )
        own = [x for key, x in known.items() if name in (None, key)]
        if not any(is_word or _fits(letters, *x) for x in own):
            shapes = ", ".join(
                f"{k} {list(s.shape[agent_dims:])}" for k, (s, agent_dims) in known.items()
            )
            key = "image_layout" if name is None else f"image_layout.{name}"
            raise UsageError(f"{key}={letters} fits no observation; the env has {shapes}")


class Image(nn.Module):
    """The network of Mnih et al. (2015), a smaller one for small images, or MinAtar's for a board.

    All dimensions but the `layout`'s H and W become channels.
    """

    def __init__(self, shape: torch.Size, layout: str, brightest: float, board: bool) -> None:
        super().__init__()
        self.dims, self.brightest = len(shape), max(brightest, 1)
        self.sides = tuple(layout.index(side) - self.dims for side in "HW")
        channels, *sides = self._arranged(torch.empty(shape)).shape
        self.shrunk = [84 if side > _MAX_SIDE else side for side in sides]
        if min(self.shrunk) >= 48:
            self.size = 512
            conv = ConvNet(channels, None, [32, 64, 64], [8, 4, 3], [4, 2, 1], 0, nn.ReLU)
        elif board:
            self.size, padding = 128, int(min(sides) < _MIN_SIDE)
            conv = ConvNet(channels, None, [16], 3, 1, padding, nn.ReLU)
        else:
            self.size = 128
            conv = ConvNet(channels, None, [16, 32], 3, [1 + (min(sides) > 16), 2], 1, nn.ReLU)
        with torch.no_grad():
            flat = conv(torch.zeros(channels, *self.shrunk)).numel()
        self.net = nn.Sequential(conv, nn.Linear(flat, self.size), nn.ReLU())

    def _arranged(self, x: Tensor) -> Tensor:
        x = x if self.sides == (-2, -1) else x.movedim(self.sides, (-2, -1))
        return x.unsqueeze(-3) if self.dims == 2 else x.flatten(-self.dims, -3)

    def forward(self, x: Tensor) -> Tensor:
        x = self._arranged(x).float() / self.brightest
        if list(x.shape[-2:]) != self.shrunk:
            small = adaptive_avg_pool2d(
                x.reshape(-1, *x.shape[-3:]), (self.shrunk[0], self.shrunk[1])
            )
            x = small.reshape(*x.shape[:-2], *self.shrunk)
        return self.net(x)
