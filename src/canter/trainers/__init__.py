"""Training: single updates, the loop around them, and ready-made recipes."""

from canter.trainers.evaluation import evaluate
from canter.trainers.learner import Learner, Phase
from canter.trainers.loading import load_policy
from canter.trainers.ppo import PPOConfig, PPOTrainer
from canter.trainers.trainer import Trainer

__all__ = ["Learner", "PPOConfig", "PPOTrainer", "Phase", "Trainer", "evaluate", "load_policy"]
