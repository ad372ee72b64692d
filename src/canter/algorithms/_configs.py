"""The settings that algorithms share."""

import inspect
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from canter import _ranks
from canter._config.base import (
    Code,
    Frames,
    Group,
    Loggers,
    Number,
    Sizes,
    SwitchOrAuto,
    Threads,
    merged,
)
from canter._config.transforms import Transforms
from canter._workers.cluster import checked_address, checked_resources
from canter._workers.pool import DEFAULT_TIMEOUT, usable_cores
from canter._workers.ray_pool import DEFAULT_START_TIMEOUT
from canter.collectors._ray import MAX_LAG

Activation: TypeAlias = Literal["tanh", "relu", "elu", "silu"]
# Settings by kind of env, as `AlgorithmConfig` lists them. Later ones win.
EnvDefaults: TypeAlias = Mapping[str, Mapping[str, object]]

_GAMMAS = "choice(0.9,0.95,0.98,0.99,0.995,0.999)"
_IMAGES = {"hidden": (), "lr": 2.5e-4, "minibatch_size": 64}


class RunConfig(Group):
    """The settings that every run has."""

    # What `canter sweep --trials` tries unless it is told. A subclass's adds to its base's.
    search_space: ClassVar[Mapping[str, str]] = {"lr": "log(1e-5,1e-2)"}

    seed: int = Field(0, ge=0, lt=2**32)
    """Decides the first weights, the envs' randomness and every random draw."""
    total_frames: int = Field(100_000, ge=1, le=10**13)
    """Env steps to train for, rounded up to whole batches."""
    lr: float = Field(1e-3, gt=0, le=10)
    """The learning rate."""
    device: str = "cpu"
    """Where the networks live."""
    num_threads: Threads = "auto"
    """The most cores that the run uses. "auto" takes those that are idle, which changes no result.
    A number is also that of torch's own threads, which is otherwise 1."""
    eval_every: int = Field(0, ge=0)
    """Frames between evaluations, of which the best policy is kept. 0 turns them off."""
    checkpoint_every: Frames = "auto"
    """Frames between checkpoints. "auto" saves as often as 1% of the time allows, and at most
    every 15 seconds. With 0, the run is saved only when it ends or is stopped."""
    keep_checkpoints: int = Field(2, ge=1)
    """How many of the newest checkpoints are kept."""
    log_every: Frames = "auto"
    """Frames between rows of metrics. "auto" gives about 1,000 rows at most, and 0 one a batch."""
    loggers: Loggers = ()
    """Where metrics go besides metrics.csv: tensorboard, wandb, or both."""
    timeout: float = Field(DEFAULT_TIMEOUT, gt=0, le=1e9)
    """Seconds after which an env's step or reset counts as hung, and ends the run."""

    @property
    def _torch_threads(self) -> int:
        """Unlike the cores of a compiled graph, their number can change a result's rounding."""
        return 1 if self.num_threads == "auto" else self.num_threads


def allowed_cores(config: RunConfig) -> int:
    """How many cores a run may use. Under torchrun, "auto" leaves the others to other ranks."""
    if config.num_threads == "auto":
        return usable_cores() if _ranks.count() == 1 else 1
    return min(config.num_threads, usable_cores())


class Schedule(Group):
    """The keys under `schedule`: what changes in the course of a run.

    >>> from canter.algorithms import Schedule
    >>> Schedule(lr="cosine").final_lr
    0.02
    """

    lr: Literal["constant", "linear", "cosine"] = "linear"
    """How the learning rate falls."""
    final_lr: float = Field(default=0.02, ge=0, le=1)
    """The share of the learning rate that is left at the end."""
    frames: int | None = Field(default=None, ge=1)
    """The frames after which schedules stay at their final values. By default they end with the
    run, also with one that is extended."""


class Ray(Group):
    """Where and how the workers run on Ray."""

    address: Annotated[str, AfterValidator(checked_address)] | None = None
    """The head of a Ray cluster that you have started, as HOST:PORT, or "auto" for the one that
    this machine belongs to. The `num_workers` workers then run on it."""
    max_lag: int = Field(default=0, ge=0, le=MAX_LAG)
    """Batches that the workers may collect ahead while the learner trains. With 0, they wait."""
    resources: Annotated[dict[str, Number], AfterValidator(checked_resources)] = Field(
        default_factory=dict
    )
    """What each worker holds, as in `ray.resources.CPU=4`. By default, one CPU."""
    start_timeout: float = Field(default=DEFAULT_START_TIMEOUT, gt=0)
    """Seconds to wait for the cluster to have room for another worker."""


class ReplayConfig(Group):
    """The keys under `replay`.

    >>> from canter.algorithms import ReplayConfig
    >>> ReplayConfig(n_steps=3).prioritized
    False
    """

    capacity: int = Field(default=1_000_000, ge=1, le=10**10)
    """The most frames that it holds."""
    n_steps: int = Field(default=1, ge=1, le=1000)
    """Rewards that are added up before a value stands in for the rest."""
    prioritized: bool = False
    """Draw frames by their TD error."""
    alpha: float = Field(default=0.6, ge=0, le=10)
    """With priorities, the power of the error that a frame's chance goes with."""
    beta: float = Field(default=0.4, ge=0, le=1)
    """With priorities, how much of their bias is corrected at first. It rises to 1."""
    compact: bool = False
    """Keep each observation once, which halves the memory."""
    on_disk: bool = False
    """Keep the frames in temporary files, for more than fits in RAM."""
    hindsight: Literal["future", "final"] | None = None
    """For an env with goals, replay steps with a goal that their episode achieved: at a later
    step, or at its last."""
    hindsight_share: float = Field(default=0.8, ge=0, le=1)
    """The share of a minibatch that gets such goals."""


def _absolute(path: object) -> object:
    return str(Path(path).expanduser().absolute()) if isinstance(path, str | Path) else path


class AlgorithmConfig(RunConfig):
    """The settings of every algorithm that has an env. Subclass one of the three below it.

    A key is a typed attribute with a default, and the string below it says what it means. Declare
    an inherited key again to change its default. `env_defaults` has other defaults for kinds of
    env: "discrete" or "continuous" actions, "agents", "images", "boards" for images of at most 16
    by 16, "goals" where hindsight can relabel, "sparse_goals" where it does and rewards are -1, 0
    or 1, "batched" for VMAS, which steps many envs as quickly as one, and "small" for at most four
    observed numbers. It adds to the base class's.

    >>> from canter.algorithms import OffPolicyConfig
    >>> class Config(OffPolicyConfig):
    ...     lr: float = 3e-4
    ...     noise: float = 0.1
    ...     env_defaults = {"images": {"hidden": ()}}
    >>> Config(noise=0.2).lr
    0.0003
    """

    env_defaults: ClassVar[EnvDefaults] = {"images": {"hidden": ()}}

    num_envs: int = Field(16, ge=1, le=65_536)
    """Envs that are stepped together."""
    num_workers: int = Field(0, ge=0, le=1024)
    """Processes that share the envs out among them. With 0, all run in this one."""
    env_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Arguments for the env, as in `env_kwargs.g=9.81`."""
    transforms: Transforms = ()
    """What is done to the env's data, in order, as in `[{name: CatFrames, N: 4, dim: -1}]`."""
    hidden: Sizes = Field((64, 64), max_length=64)
    """The sizes of the networks' hidden layers."""
    gamma: float = Field(0.99, ge=0, le=1)
    """The discount."""
    compile: SwitchOrAuto = "auto"
    """Whether to capture the policy and the update. "auto" does, unless the run is too short to
    repay a second or two."""
    eval_episodes: int = Field(10, ge=1, le=1_000_000)
    """Episodes in each evaluation."""
    frames_per_batch: int = Field(1024, ge=1, le=2**26)
    """Frames that are collected between updates, by all envs together."""
    activation: Activation = "tanh"
    """What follows each hidden layer."""
    network: Code = None
    """Your own network in place of each MLP, made as `network(in_features, out_features)`."""
    encoder: Code = None
    """Your own module from observations to features, made as `encoder(specs)`."""
    loss: Code = None
    """Your own loss, made with the arguments of the algorithm's: a subclass of it, say."""
    loss_kwargs: dict[str, Any] = Field(default_factory=dict)
    """More arguments for the loss, as in `loss_kwargs.loss_function=l1`."""
    schedule: Schedule = Schedule()
    """What changes in the course of a run."""
    max_grad_norm: float | None = Field(0.5, gt=0)
    """Gradients are scaled down to this norm."""
    normalize_observations: bool = True
    """Standardise numeric observations inside the policy, by running statistics."""
    image_layout: str | dict[str, str] = "auto"
    """A letter for each dimension of an image whose shape does not tell, as in THWC, or "flat" if
    it is no image. For one of several observations, `image_layout.NAME=CHW`."""
    init_from: Annotated[str | None, BeforeValidator(_absolute)] = None
    """The folder of another run, or its best.safetensors, whose policy this run starts from."""
    ray: Ray = Ray()
    """Collecting on a Ray cluster."""

    @pydantic.model_validator(mode="after")
    def _check_ray(self) -> Self:
        if self.ray.address is None and (self.ray.max_lag or self.ray.resources):
            raise ValueError("ray.max_lag and ray.resources need a cluster: give ray.address")
        if self.ray.address is not None and not self.num_workers:
            raise ValueError("ray.address needs num_workers, the number of workers to run there")
        return self

    @property
    def sequence_steps(self) -> int | None:
        """The length of the sequences that a recurrent policy is trained on; None for any other."""
        return self.sequence_length if isinstance(self, RecurrentKeys) and self.recurrent else None

    @classmethod
    def _defaults_for(cls, kinds: Collection[str]) -> dict[str, object]:
        """Each class adds to the table that it inherits, and a default that it declares wins."""
        found: dict[str, object] = {}
        for owner in reversed(cls.__mro__):
            found = {k: x for k, x in found.items() if k not in inspect.get_annotations(owner)}
            for kind, own in vars(owner).get("env_defaults", {}).items():
                found = merged(found, own) if kind in kinds else found
        return found


class RecurrentKeys(Group):
    """The settings of a recurrent policy. With `Replay`, minibatches then hold sequences.

    >>> from canter.algorithms import OffPolicyConfig, RecurrentKeys
    >>> class Config(RecurrentKeys, OffPolicyConfig): ...
    >>> Config(recurrent="gru").sequence_steps
    16
    """

    recurrent: Literal["lstm", "gru"] | None = None
    """Give the policy a memory, for tasks in which an observation does not tell all."""
    recurrent_size: int = Field(64, ge=1, le=16_384)
    """The size of that memory."""
    sequence_length: int = Field(16, ge=1, le=100_000)
    """Consecutive steps that a recurrent policy is trained on: how far back it learns to look."""


class EntropyKeys(Group):
    """The settings of a learned weight of entropy, as SAC has.

    >>> from canter.algorithms import EntropyKeys, OffPolicyConfig
    >>> class Config(EntropyKeys, OffPolicyConfig): ...
    >>> Config(alpha=0.01, min_alpha=0.05).alpha_options
    {'alpha_init': 0.01, 'min_alpha': 0.01}
    """

    # In most of hindsight's early samples nothing has moved, so the goal is kept by keeping away.
    # With less entropy than this, a policy learns only that.
    env_defaults: ClassVar[EnvDefaults] = {"sparse_goals": {"min_alpha": 0.05}}

    alpha: float = Field(1.0, gt=0)
    """The weight of entropy at the start. It is then learned."""
    min_alpha: float = Field(0.0, ge=0)
    """That weight does not fall below this, nor below `alpha` if it starts lower."""

    @property
    def alpha_options(self) -> dict[str, float]:
        """Those two as arguments of a loss, where they are not 1 and 0."""
        start = {"alpha_init": self.alpha} if self.alpha != 1 else {}
        return start | ({"min_alpha": min(self.min_alpha, self.alpha)} if self.min_alpha else {})


class OnPolicyConfig(RecurrentKeys, AlgorithmConfig):
    """The settings for `Rollouts`. If a subclass has a `minibatch_size`, it is fitted to the batch.

    >>> from canter.algorithms import OnPolicyConfig
    >>> OnPolicyConfig(recurrent="gru").sequence_steps
    16
    """

    env_defaults: ClassVar[EnvDefaults] = {"batched": {"num_envs": 128}}
    search_space: ClassVar[Mapping[str, str]] = {"gamma": _GAMMAS}
    least_steps: ClassVar[int] = 32  # from each env in a batch, unless the user chooses its size

    normalize_rewards: bool = True
    """Divide rewards by the deviation of the discounted return. Reported returns stay raw."""
    share_params: bool = True
    """Whether the agents of a group use one network, or one each."""
    central_critic: bool = False
    """Let each agent's critic also read the env's "state", or else all agents' observations."""


class SampledConfig(AlgorithmConfig):
    """The settings of the algorithms that learn from stored frames."""

    num_envs: int = 1
    hidden: tuple[int, ...] = (256, 256)
    activation: Activation = "relu"
    schedule: Schedule = Schedule(lr="constant")
    max_grad_norm: float | None = None
    normalize_observations: bool = False
    frames_per_batch: int = 16
    minibatch_size: int = Field(256, ge=1, le=2**20)
    """Frames in each gradient step."""
    updates_per_frame: float = Field(1.0, gt=0, le=1000)
    """Gradient steps for each frame after the warm-up."""
    tau: float = Field(0.005, gt=0, le=1)
    """The share of the way that target networks move after each update."""
    reward_scale: float = Field(1.0, gt=0)
    """Rewards are multiplied by this for learning. Reported returns stay raw."""
    architecture: Literal["mlp", "simba"] = "mlp"
    """With "simba", each hidden size is a residual block with layer normalisation."""
    critic_hidden: Sizes | None = Field(None, max_length=64)
    """The sizes of the critics' hidden layers, if they are not `hidden`."""
    critic_dropout: float = Field(0.0, ge=0, lt=1)
    """The rate of dropout in the critics, which then have layer normalisation too, as in DroQ."""


class OffPolicyConfig(SampledConfig):
    """The settings for `Replay`.

    >>> from canter.algorithms import OffPolicyConfig
    >>> OffPolicyConfig(replay={"capacity": "1e5"}).replay.capacity
    100000
    """

    env_defaults: ClassVar[EnvDefaults] = {
        "images": _IMAGES | {"replay": {"capacity": 100_000, "compact": True}},
        "small": {"total_frames": 20_000, "warmup_frames": 1000, "hidden": (64, 64)},
        "goals": {
            "gamma": 0.95,
            "normalize_observations": True,
            "warmup_frames": 1000,
            "replay": {"hindsight": "future"},
        },
    }

    search_space: ClassVar[Mapping[str, str]] = {
        "lr": "log(1e-4,3e-3)",
        "gamma": _GAMMAS,
        "minibatch_size": "choice(64,128,256)",
    }

    warmup_frames: int = Field(5000, ge=0)
    """Frames before the first update. Their actions are random, unless there is `init_from`."""
    replay: ReplayConfig = ReplayConfig()
    """The replay buffer."""


class OfflineConfig(SampledConfig):
    """The settings for `Dataset`.

    >>> from canter.algorithms import OfflineConfig
    >>> OfflineConfig(dataset="pendulum/mixed-v0").minibatch_size
    256
    """

    env_defaults: ClassVar[EnvDefaults] = {
        "images": _IMAGES,
        "small": {"total_frames": 30_000, "hidden": (64, 64), "lr": 1e-3},
    }

    frames_per_batch: int = 100
    normalize_observations: bool = True
    lr: float = 3e-4
    dataset: str | None = Field(None, max_length=1000)
    """The id of a local Minari dataset. With no env to step, a frame stands for one update."""
