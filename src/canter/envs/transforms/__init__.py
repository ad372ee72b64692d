"""Transforms: changes to what an env returns and is given."""

from canter.envs.transforms.base import Compose, Transform
from canter.envs.transforms.env import TransformedEnv
from canter.envs.transforms.episodes import InitTracker, RewardSum, StepCounter
from canter.envs.transforms.images import CenterCrop, GrayScale, Resize, ToTensorImage
from canter.envs.transforms.keys import (
    ActionMask,
    ExcludeTransform,
    RenameTransform,
    SelectTransform,
)
from canter.envs.transforms.normalize import ObservationNorm, VecNorm
from canter.envs.transforms.primers import EndOfLifeTransform, TensorDictPrimer
from canter.envs.transforms.repeats import FrameSkipTransform, NoopResetEnv
from canter.envs.transforms.shapes import (
    CatFrames,
    CatTensors,
    FlattenObservation,
    PermuteTransform,
    SqueezeTransform,
    UnsqueezeTransform,
)
from canter.envs.transforms.stored import (
    BurnInTransform,
    DoneTransform,
    RandomCropTensorDict,
    Reward2GoTransform,
)
from canter.envs.transforms.values import (
    ClipTransform,
    DoubleToFloat,
    DTypeCastTransform,
    RewardClipping,
    RewardScaling,
    SignTransform,
)

__all__ = [
    "ActionMask",
    "BurnInTransform",
    "CatFrames",
    "CatTensors",
    "CenterCrop",
    "ClipTransform",
    "Compose",
    "DTypeCastTransform",
    "DoneTransform",
    "DoubleToFloat",
    "EndOfLifeTransform",
    "ExcludeTransform",
    "FlattenObservation",
    "FrameSkipTransform",
    "GrayScale",
    "InitTracker",
    "NoopResetEnv",
    "ObservationNorm",
    "PermuteTransform",
    "RandomCropTensorDict",
    "RenameTransform",
    "Resize",
    "Reward2GoTransform",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "SelectTransform",
    "SignTransform",
    "SqueezeTransform",
    "StepCounter",
    "TensorDictPrimer",
    "ToTensorImage",
    "Transform",
    "TransformedEnv",
    "UnsqueezeTransform",
    "VecNorm",
]
