"""Environments, their batches and their transforms."""

from canter.envs.base import EnvBase
from canter.envs.batched import EnvCreator, SerialEnv
from canter.envs.libs.dm_control import DMControlEnv
from canter.envs.libs.envpool import MultiThreadedEnv
from canter.envs.libs.gym import GymEnv, GymWrapper
from canter.envs.libs.pettingzoo import PettingZooWrapper
from canter.envs.parallel import ParallelEnv
from canter.envs.transforms import (
    ActionMask,
    CatFrames,
    CatTensors,
    ClipTransform,
    Compose,
    DoubleToFloat,
    ExcludeTransform,
    FlattenObservation,
    FrameSkipTransform,
    GrayScale,
    InitTracker,
    NoopResetEnv,
    ObservationNorm,
    RenameTransform,
    Resize,
    RewardClipping,
    RewardScaling,
    RewardSum,
    SignTransform,
    StepCounter,
    ToTensorImage,
    Transform,
    TransformedEnv,
    UnsqueezeTransform,
    VecNorm,
)
from canter.envs.utils import ExplorationType, check_env_specs, set_exploration_type, step_mdp

__all__ = [
    "ActionMask",
    "CatFrames",
    "CatTensors",
    "ClipTransform",
    "Compose",
    "DMControlEnv",
    "DoubleToFloat",
    "EnvBase",
    "EnvCreator",
    "ExcludeTransform",
    "ExplorationType",
    "FlattenObservation",
    "FrameSkipTransform",
    "GrayScale",
    "GymEnv",
    "GymWrapper",
    "InitTracker",
    "MultiThreadedEnv",
    "NoopResetEnv",
    "ObservationNorm",
    "ParallelEnv",
    "PettingZooWrapper",
    "RenameTransform",
    "Resize",
    "RewardClipping",
    "RewardScaling",
    "RewardSum",
    "SerialEnv",
    "SignTransform",
    "StepCounter",
    "ToTensorImage",
    "Transform",
    "TransformedEnv",
    "UnsqueezeTransform",
    "VecNorm",
    "check_env_specs",
    "set_exploration_type",
    "step_mdp",
]
