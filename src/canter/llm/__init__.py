"""Fine-tuning language models from rewards. This needs the extra `llm`."""

from canter.llm.config import GRPOConfig
from canter.llm.env import ChatEnv
from canter.llm.loss import GRPOLoss
from canter.llm.policy import ChatPolicy
from canter.llm.trainer import GRPOTrainer

__all__ = ["ChatEnv", "ChatPolicy", "GRPOConfig", "GRPOLoss", "GRPOTrainer"]
