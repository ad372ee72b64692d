"""A device that computes on the CPU, but is as strict as Apple's GPUs: it has no float64, and its
tensors mix neither with the CPU's nor with numpy. Torch can register one only once in a process.

`python tests/simulated_device.py FOLDER [NAME...]` trains runs on it, and prints "ok NAME".
"""

import os
import sys
import warnings
from pathlib import Path

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "toy"
aten = torch.ops.aten
MIXING = {aten.copy_, aten.index, aten.index_put_, aten.index_put, aten._index_put_impl_}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype is torch.float64:
            raise TypeError("this device has no float64")
        layout = values.shape, values.stride(), values.storage_offset()
        self = cls._make_wrapper_subclass(cls, *layout, dtype=values.dtype, device=f"{NAME}:0")
        self.held = values
        return self

    def __repr__(self):
        return f"OnDevice({self.held})"

    def tolist(self):
        return self.held.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("a tensor on the device has no numpy array")
        return self.held.numpy(force=True).copy()

    def __deepcopy__(self, memo):
        twin = OnDevice(self.held.clone())
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(twin, self.requires_grad) if is_parameter else twin

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        return dispatch(function, arguments, keywords or {})


def dispatch(function, arguments, keywords):
    if function.overloadpacket is aten.to:  # which comes whole in inference mode
        with Operations():
            return function.decompose(*arguments, **keywords)
    tensors = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, torch.Tensor)]
    is_there, target = any(isinstance(x, OnDevice) for x in tensors), keywords.get("device")
    goes_there = is_there if target is None else target.type == NAME
    if not (is_there or goes_there):
        return function(*arguments, **keywords)
    others = [x for x in tensors if not isinstance(x, OnDevice)]
    if is_there and function.overloadpacket not in MIXING and any(x.ndim for x in others):
        raise RuntimeError(f"{function} mixes the device with the CPU")
    if function.overloadpacket in MIXING - {aten.copy_} and not isinstance(arguments[0], OnDevice):
        raise RuntimeError(f"{function} indexes the CPU from the device")
    own = keywords | ({} if target is None else {"device": torch.device("cpu")})
    plain, own = tree_map_only(OnDevice, lambda x: x.held, (arguments, own))
    out = function(*plain, **own)
    if function._schema.is_mutable:
        return None if out is None else keywords.get("out", arguments[0])
    out = tree_map_only(torch.Tensor, OnDevice, out) if goes_there else out
    is_view = function.is_view and is_there and goes_there
    return return_and_correct_aliasing(function, arguments, keywords, out) if is_view else out


class Operations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
        return dispatch(function, arguments, keywords or {})


class Constructors(TorchFunctionMode):
    """These copy their data below the dispatcher."""

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        keywords = dict(keywords or {})
        if function is torch.Tensor.new_tensor and isinstance(arguments[0], OnDevice):
            return torch.tensor(arguments[1], dtype=arguments[0].dtype).to(NAME)
        if function in (torch.tensor, torch.as_tensor) and not torch.is_tensor(arguments[0]):
            device = keywords.pop("device", None)
            return function(*arguments, **keywords).to(device)
        return function(*arguments, **keywords)


def keeping_parameters(to):
    """A real device keeps a module's parameters the same objects."""

    def move(*arguments, **keywords):
        torch.__future__.set_swap_module_params_on_conversion(True)
        try:
            return to(*arguments, **keywords)
        finally:
            torch.__future__.set_swap_module_params_on_conversion(False)

    return move


TINY = {"num_envs": 2, "frames_per_batch": 16, "total_frames": 32, "hidden": 4, "eval_episodes": 1}
STORED = {"minibatch_size": 4, "updates_per_frame": 0.25}
RANKED = STORED | {"replay": {"prioritized": True, "n_steps": 2}}
NORMALIZED = {"transforms": [{"name": "VecNorm", "in_keys": "observation"}]}
RAINBOW = {"distribution": "categorical", "value_range": [0, 9], "noisy": True}
RUNS = {
    "ppo": ("Pendulum-v1", NORMALIZED | {"objective": "kl"}),
    "ppo-native": ("native/CartPole-v1", NORMALIZED),
    "a2c": ("InvertedPendulum-v5", {"recurrent": "gru", "sequence_length": 2}),  # in float64
    "reinforce": ("Taxi-v4", {}),
    "dqn": ("CartPole-v1", RANKED | {"target_every": 2}),
    "sac": ("InvertedPendulum-v5", STORED | {"normalize_observations": True}),
    "td3": ("native/Pendulum-v1", RANKED),
    "ddpg": ("Pendulum-v1", STORED),
    "redq": ("Pendulum-v1", STORED | {"num_critics": 3}),
    "iql": ("Pendulum-v1", STORED | {"dataset": "random-v0", "num_envs": 1, "eval_every": 0}),
    "cql": ("Pendulum-v1", STORED | {"dataset": "random-v0", "num_envs": 1, "eval_every": 0}),
    "bc": ("Pendulum-v1", STORED | {"dataset": "random-v0", "num_envs": 1, "eval_every": 0}),
    "td3_bc": ("Pendulum-v1", STORED | {"dataset": "random-v0", "num_envs": 1, "eval_every": 0}),
    "crossq": ("Pendulum-v1", STORED),
    "tqc": ("Pendulum-v1", STORED | {"architecture": "simba", "critic_dropout": 0.1}),
    "pqn": ("CartPole-v1", {}),
    "dqn-rainbow": ("CartPole-v1", STORED | RAINBOW),
    "qmix": ("pettingzoo/mpe2.simple_spread_v4", STORED | {"env_kwargs": {"max_cycles": 9}}),
    "alphazero": ("native/TicTacToe", STORED | {"simulations": 2}),
}


def use(name, out):
    from canter.trainers import Trainer, load_policy, resume

    env, settings = RUNS[name]
    settings = settings if "native/" in env else {"env_kwargs": {"max_episode_steps": 9}} | settings
    with Trainer(
        name.partition("-")[0], env, out=out, device=NAME, progress=False, **TINY | settings
    ) as first:
        first.train()
    with resume(out, total_frames=48, progress=False) as trainer:
        assert trainer.train()["frames"] == 48
        assert np.isfinite(trainer.evaluate().mean_return)
        assert all(isinstance(x, OnDevice) for x in trainer.learner.loss.parameters())
    if name not in ("alphazero", "qmix"):
        (spec,) = trainer.specs.observations.values()
        observation, info = np.zeros(spec.shape), {"action_mask": np.ones(6)}
        here, there = (load_policy(out, device=x).act(observation, info) for x in ("cpu", NAME))
        np.testing.assert_allclose(here, there, atol=1e-5)


if __name__ == "__main__":
    from canter.data import write_minari
    from canter.envs import GymEnv

    os.environ["MINARI_DATASETS_PATH"] = sys.argv[1]
    write_minari("random-v0", GymEnv("Pendulum-v1").rollout(20))
    warnings.simplefilter("ignore")
    _setup_privateuseone_for_python_backend(NAME)
    torch.toy.synchronize = lambda: None
    torch.nn.Module.to = keeping_parameters(torch.nn.Module.to)
    for run in sys.argv[2:] or RUNS:
        with Constructors(), Operations():
            use(run, Path(sys.argv[1], run))
        print("ok", run, flush=True)
