"""Running statistics under torchrun."""

from torch import nn

from canter import _ranks
from canter._errors import UsageError
from canter.data._moments import moments_in


def sync_normalizers(env: nn.Module) -> None:
    """Give each `VecNorm` of `env` the mean and variance of what all ranks have seen.

    Every rank must call it, after each batch, say. In a lone process it changes nothing.

    >>> from canter.distributed import sync_normalizers
    >>> from canter.envs import GymEnv, TransformedEnv, VecNorm
    >>> env = TransformedEnv(GymEnv("CartPole-v1"), VecNorm(["observation"]))
    >>> _ = env.rollout(5)
    >>> sync_normalizers(env)
    """
    if not isinstance(env, nn.Module):
        raise TypeError(f"give an env or a transform, not a {type(env).__name__}")
    if not (found := moments_in(env)):
        raise UsageError(
            "the env has no VecNorm in this process: put it around a ParallelEnv, not inside it"
        )
    if _ranks.join() > 1:
        for moments in found:
            moments.pool()
