"""Frames into MP4 and GIF files."""

import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.nn.functional import pad

from canter._errors import UsageError, require
from canter._storage.atomic import atomic_write
from canter.record._files import check_place

_GIF_FPS = 50  # browsers slow a quicker GIF down to 10
_GIF_PIXELS = 2**30  # all of a GIF's frames are in memory at once


def as_frames(video: object) -> np.ndarray:
    """uint8 [time, height, width, 3], from [time, channels, height, width] or a batch of those."""
    video = torch.as_tensor(video).detach().cpu()
    if video.ndim not in (4, 5) or video.shape[-3] not in (1, 3) or not video.numel():
        raise UsageError(
            "a video is shaped [time, channels, height, width], with 1 or 3 channels and perhaps "
            f"a batch dimension in front, but this one is {list(video.shape)}"
        )
    video = as_bytes(video if video.ndim == 4 else grid(video.transpose(0, 1)))
    return video.expand(-1, 3, -1, -1).movedim(1, -1).contiguous().numpy()


def as_bytes(image: torch.Tensor) -> torch.Tensor:
    """Floats count from 0 to 1, and whole numbers from 0 to 255."""
    top = 1 if image.is_floating_point() or image.dtype == torch.bool else 255
    if image.dtype != torch.uint8 and not ((image >= 0) & (image <= top)).all():
        raise UsageError(
            f"an image of {image.dtype} must lie from 0 to {top}, "
            f"but this one goes from {image.min():g} to {image.max():g}"
        )
    return (image * 255.0).round().byte() if top == 1 else image.byte()


def grid(images: torch.Tensor) -> torch.Tensor:
    """[..., count, channels, height, width] side by side, in rows that make about a square."""
    count = images.shape[-4]
    columns = math.isqrt(count - 1) + 1
    cells = pad(images, (0, 0, 0, 0, 0, 0, 0, -count % columns)).unbind(-4)
    rows = [torch.cat(cells[i : i + columns], -1) for i in range(0, len(cells), columns)]
    return torch.cat(rows, -2)


def encode_gif(file: BinaryIO, frames: Iterable[np.ndarray], fps: float) -> None:
    pillow, stride = require("PIL.Image", "video"), math.ceil(fps / _GIF_FPS)

    def images() -> Iterator[Any]:
        for count, frame in enumerate(itertools.islice(frames, 0, None, stride)):
            if count * frame.shape[0] * frame.shape[1] > _GIF_PIXELS:
                raise UsageError(f"{count} such frames are too many for a GIF: write an MP4")
            yield pillow.fromarray(frame).quantize(method=pillow.Quantize.FASTOCTREE)

    rest, delay = images(), 10 * round(100 * stride / fps)  # a GIF counts in hundredths
    next(rest).save(file, "GIF", save_all=True, append_images=rest, duration=delay, loop=0)


def encode_mp4(file: BinaryIO, frames: Iterable[np.ndarray], fps: float) -> None:
    av = require("av", "video")
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1000))
        for count, frame in enumerate(frames):
            # Players want yuv420p, which wants even sides.
            frame = np.pad(frame, [(0, side % 2) for side in frame.shape[:2]] + [(0, 0)], "edge")
            if not count:
                codec = stream.codec_context
                codec.height, codec.width, codec.pix_fmt = *frame.shape[:2], "yuv420p"
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


FORMATS = {".gif": encode_gif, ".mp4": encode_mp4}


def write_video(target: Path, frames: Iterable[np.ndarray], fps: float) -> None:
    """Write uint8 frames of [height, width, 3], which are asked for one at a time."""
    if (encode := FORMATS.get(target.suffix.lower())) is None:
        raise UsageError(f"a video's name ends in .mp4 or .gif, unlike {target}")
    if not 0 < fps < math.inf:
        raise UsageError(f"fps must be above 0, got {fps}")
    check_place(target)
    with atomic_write(target) as file:
        encode(file, frames, fps)
