"""Fine-tuning language models from rewards. This needs the extra `llm`."""

from canter._llm.env import ChatEnv
from canter._llm.loss import GRPOLoss
from canter._llm.policy import ChatPolicy
from canter.trainers._named import GRPOConfig, GRPOTrainer

__all__ = ["ChatEnv", "ChatPolicy", "GRPOConfig", "GRPOLoss", "GRPOTrainer"]
