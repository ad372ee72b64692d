"""A trainer and a config under the name of each built-in algorithm."""

from typing import ClassVar

from canter._sources.env_source import Env
from canter.algorithms import (
    A2C,
    BC,
    CQL,
    DDPG,
    DQN,
    GRPO,
    IQL,
    PPO,
    PQN,
    QMIX,
    REDQ,
    SAC,
    TD3,
    TD3BC,
    TQC,
    AlphaZero,
    CrossQ,
    Reinforce,
)
from canter.algorithms._configs import RunConfig
from canter.algorithms.base import Algorithm
from canter.trainers._setup import Place
from canter.trainers._trainer import Trainer

TRAINERS: dict[type[Algorithm], type[Trainer]] = {}


class _Named(Trainer):
    _kind: ClassVar[type[Algorithm]]

    def __init_subclass__(cls, algorithm: type[Algorithm] | None = None) -> None:
        if algorithm is not None:
            cls._kind, TRAINERS[algorithm] = algorithm, cls

    def __init__(
        self,
        env: Env,
        config: RunConfig | Place | None = None,
        *,
        out: Place | None = None,
        progress: bool = True,
        trust_code: bool = False,
        **settings: object,
    ) -> None:
        super().__init__(
            self._kind, env, config, out=out, progress=progress, trust_code=trust_code, **settings
        )


class PPOTrainer(_Named, algorithm=PPO):
    """`Trainer(PPO, env, ...)`."""


class A2CTrainer(_Named, algorithm=A2C):
    """`Trainer(A2C, env, ...)`."""


class ReinforceTrainer(_Named, algorithm=Reinforce):
    """`Trainer(Reinforce, env, ...)`."""


class DQNTrainer(_Named, algorithm=DQN):
    """`Trainer(DQN, env, ...)`."""


class DDPGTrainer(_Named, algorithm=DDPG):
    """`Trainer(DDPG, env, ...)`."""


class TD3Trainer(_Named, algorithm=TD3):
    """`Trainer(TD3, env, ...)`."""


class SACTrainer(_Named, algorithm=SAC):
    """`Trainer(SAC, env, ...)`."""


class REDQTrainer(_Named, algorithm=REDQ):
    """`Trainer(REDQ, env, ...)`."""


class IQLTrainer(_Named, algorithm=IQL):
    """`Trainer(IQL, env, ...)`."""


class CQLTrainer(_Named, algorithm=CQL):
    """`Trainer(CQL, env, ...)`."""


class CrossQTrainer(_Named, algorithm=CrossQ):
    """`Trainer(CrossQ, env, ...)`."""


class TQCTrainer(_Named, algorithm=TQC):
    """`Trainer(TQC, env, ...)`."""


class PQNTrainer(_Named, algorithm=PQN):
    """`Trainer(PQN, env, ...)`."""


class QMIXTrainer(_Named, algorithm=QMIX):
    """`Trainer(QMIX, env, ...)`."""


class BCTrainer(_Named, algorithm=BC):
    """`Trainer(BC, env, ...)`."""


class TD3BCTrainer(_Named, algorithm=TD3BC):
    """`Trainer(TD3BC, env, ...)`."""


class AlphaZeroTrainer(_Named, algorithm=AlphaZero):
    """`Trainer(AlphaZero, env, ...)`."""


class GRPOTrainer(_Named, algorithm=GRPO):
    """`Trainer(GRPO, prompts, ...)`, where `prompts` is a list, or the path of a JSON Lines file.

    With `out`, the run can be resumed by `canter.trainers.resume`, and `out/policy` is a folder
    that transformers or peft loads. `evaluate` answers the held-out prompts with no sampling; if
    none are held out, the first training prompts stand in, as many as a batch has frames.

    >>> from canter.llm import GRPOTrainer
    >>> trainer = GRPOTrainer(
    ...     ["Name a colour."],
    ...     model="HuggingFaceTB/SmolLM2-135M-Instruct",
    ...     reward=lambda reply: -len(reply),
    ...     lora=4, max_new_tokens=2, num_prompts=1, group_size=2, total_frames=2, progress=False,
    ... )
    >>> trainer.train()["frames"]
    2
    """


PPOConfig = PPO.Config
A2CConfig = A2C.Config
ReinforceConfig = Reinforce.Config
DQNConfig = DQN.Config
DDPGConfig = DDPG.Config
TD3Config = TD3.Config
SACConfig = SAC.Config
REDQConfig = REDQ.Config
IQLConfig = IQL.Config
CQLConfig = CQL.Config
CrossQConfig = CrossQ.Config
TQCConfig = TQC.Config
PQNConfig = PQN.Config
QMIXConfig = QMIX.Config
BCConfig = BC.Config
TD3BCConfig = TD3BC.Config
AlphaZeroConfig = AlphaZero.Config
GRPOConfig = GRPO.Config
