"""Checking that an env does what its specs say."""

import torch
from tensordict import TensorDictBase

from canter._errors import SpecError
from canter._keys import leaves, show
from canter.envs._core import EnvCore
from canter.envs._layout import strict

_STEPS = 200


class SpecMismatch(SpecError, AssertionError):
    """What `check_env_specs` raises."""


def check_env_specs(
    env: EnvCore,
    return_contiguous: bool | None = None,
    check_dtype: bool = True,
    seed: int | None = None,
    tensordict: TensorDictBase | None = None,
) -> None:
    """Take 200 random steps, and raise if a key, shape, dtype or value breaks the specs.

    Torch's generator is left as it was. The env is not: reset it afterwards. `return_contiguous`
    has no effect.

    >>> from canter.envs import GymEnv, check_env_specs
    >>> check_env_specs(GymEnv("CartPole-v1"))
    """
    if not isinstance(env, EnvCore):
        raise TypeError(
            f"check_env_specs takes a canter env, not a {type(env).__name__}; "
            "wrap a Gymnasium env in GymWrapper"
        )
    with torch.random.fork_rng(devices=[]), torch.no_grad(), strict(check_dtype):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            env.set_seed(seed)
        try:
            root = env.reset(tensordict)
            given = set() if tensordict is None else set(leaves(tensordict))
            _compare(env, root, given, "on reset", stepped=False)
            for count in range(1, _STEPS + 1):
                step, root = env.step_and_maybe_reset(env.rand_action(root))
                _compare(env, step.get("next"), given, f"at step {count}", stepped=True)
                _compare(env, root, given, f"on the reset after step {count}", stepped=False)
        except SpecError as error:
            notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
            raise SpecMismatch(f"{error}{notes}") from None


def _compare(
    env: EnvCore, td: TensorDictBase, given: set[tuple[str, ...]], when: str, *, stepped: bool
) -> None:
    layout = env._step_layout
    required = layout.carried | (layout.rewards if stepped else {})
    found = leaves(td)
    if extra := found.keys() - required.keys() - layout.states.keys() - given:
        raise SpecError(f"the env returned {show(min(extra))} {when}, which no spec lists")
    for path, spec in required.items():
        if (value := found.get(path)) is None:
            raise SpecError(f"the env returned no {show(path)} {when}, which its specs list")
        if isinstance(value, torch.Tensor) and not value.isfinite().all():
            raise SpecError(f"the env returned NaN or infinity in {show(path)} {when}")
        if (problem := spec._problem(value)) is not None:
            raise SpecError(f"{show(path)} {problem} {when}: got {value}, and its spec is {spec}")
