"""Training: single updates, the trainer that runs an algorithm, and what follows a run."""

from canter._learner.learner import Learner
from canter._learner.phase import Phase
from canter._sources.evaluation import evaluate
from canter.deploy import export_policy, load_policy
from canter.trainers._named import (
    A2CConfig,
    A2CTrainer,
    AlphaZeroConfig,
    AlphaZeroTrainer,
    CQLConfig,
    CQLTrainer,
    DDPGConfig,
    DDPGTrainer,
    DQNConfig,
    DQNTrainer,
    IQLConfig,
    IQLTrainer,
    PPOConfig,
    PPOTrainer,
    REDQConfig,
    REDQTrainer,
    ReinforceConfig,
    ReinforceTrainer,
    SACConfig,
    SACTrainer,
    TD3Config,
    TD3Trainer,
)
from canter.trainers._op_hooks import (
    LogScalar,
    LogValidationReward,
    OptimizerHook,
    ReplayBufferTrainer,
    TrainerHookBase,
    UpdateWeights,
)
from canter.trainers._resuming import resume
from canter.trainers._trainer import Trainer

__all__ = [
    "A2CConfig",
    "A2CTrainer",
    "AlphaZeroConfig",
    "AlphaZeroTrainer",
    "CQLConfig",
    "CQLTrainer",
    "DDPGConfig",
    "DDPGTrainer",
    "DQNConfig",
    "DQNTrainer",
    "IQLConfig",
    "IQLTrainer",
    "Learner",
    "LogScalar",
    "LogValidationReward",
    "OptimizerHook",
    "PPOConfig",
    "PPOTrainer",
    "Phase",
    "REDQConfig",
    "REDQTrainer",
    "ReinforceConfig",
    "ReinforceTrainer",
    "ReplayBufferTrainer",
    "SACConfig",
    "SACTrainer",
    "TD3Config",
    "TD3Trainer",
    "Trainer",
    "TrainerHookBase",
    "UpdateWeights",
    "evaluate",
    "export_policy",
    "load_policy",
    "resume",
]
