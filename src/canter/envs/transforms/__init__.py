"""Transforms: changes to what an env returns and is given."""

from canter.envs.transforms.base import Compose, Transform
from canter.envs.transforms.env import TransformedEnv
from canter.envs.transforms.episodes import InitTracker, RewardSum, StepCounter
from canter.envs.transforms.images import GrayScale, Resize, ToTensorImage
from canter.envs.transforms.keys import ActionMask, ExcludeTransform, RenameTransform
from canter.envs.transforms.normalize import ObservationNorm, VecNorm
from canter.envs.transforms.repeats import FrameSkipTransform, NoopResetEnv
from canter.envs.transforms.shapes import (
    CatFrames,
    CatTensors,
    FlattenObservation,
    UnsqueezeTransform,
)
from canter.envs.transforms.values import (
    ClipTransform,
    DoubleToFloat,
    RewardClipping,
    RewardScaling,
    SignTransform,
)

__all__ = [
    "ActionMask",
    "CatFrames",
    "CatTensors",
    "ClipTransform",
    "Compose",
    "DoubleToFloat",
    "ExcludeTransform",
    "FlattenObservation",
    "FrameSkipTransform",
    "GrayScale",
    "InitTracker",
    "NoopResetEnv",
    "ObservationNorm",
    "RenameTransform",
    "Resize",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "SignTransform",
    "StepCounter",
    "ToTensorImage",
    "Transform",
    "TransformedEnv",
    "UnsqueezeTransform",
    "VecNorm",
]
