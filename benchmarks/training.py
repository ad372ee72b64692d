"""Whole training, beside Stable-Baselines3, SBX, rejax and TorchRL.

Within a workload every library has the same networks, minibatches and number of updates, and makes
them after the same number of frames. Evaluation and checkpoints are off. A library that is built on
torch runs on one thread and on two, and the better figure counts. JAX uses every core by itself.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gymnasium
import torch

ENDLESS = 10**9


@dataclass
class Workload:
    frames: int  # in each call of a contender's function
    contenders: dict[str, Callable]  # given a device, each sets up and returns that function
    targets: dict[str, float]  # by peer, whose contenders' labels start with its name


def on_threads(label, make):
    def made(threads, device):
        torch.set_num_threads(threads)
        train = make(device)

        def run():
            torch.set_num_threads(threads)
            train()

        return run

    return {f"{label}, 1 thread": partial(made, 1), f"{label}, 2 threads": partial(made, 2)}


def canter(algorithm, env, frames, settings, device, **more):
    import canter.trainers

    recipe = getattr(canter.trainers, f"{algorithm}Trainer")
    usual = {"total_frames": ENDLESS, "checkpoint_every": 0, "eval_every": 0, "device": str(device)}
    trainer = recipe(env, progress=False, **usual | settings | more)
    trainer.add_hook("update", lambda t: t.stop(), every=frames)
    while trainer.frames < settings.get("warmup_frames", 0):
        trainer.train()
    return trainer.train


def baselines(package, algorithm, env, envs, frames, settings, device):
    """Stable-Baselines3, or SBX, which has its interface."""
    from stable_baselines3.common.vec_env import DummyVecEnv

    vector = DummyVecEnv([lambda: gymnasium.make(env, disable_env_checker=True)] * envs)
    kind = getattr(__import__(package), algorithm)
    model = kind("MlpPolicy", vector, device=str(device), **settings)
    while model.num_timesteps < settings.get("learning_starts", 0):
        model.learn(frames, reset_num_timesteps=False)
    return lambda: model.learn(frames, reset_num_timesteps=False)


def contenders(algorithm, env, envs, frames, ours, theirs):
    mine = partial(canter, algorithm, env, frames, ours | {"num_envs": envs})
    shared = algorithm, env, envs, frames, theirs
    return {
        "canter, captured": partial(mine, compile=True),
        "canter, eager": partial(mine, compile=False),
        **on_threads("Stable-Baselines3", partial(baselines, "stable_baselines3", *shared)),
        "SBX": partial(baselines, "sbx", *shared),
    }


# PPO: 16 envs x 128 steps, 4 epochs, minibatches of 256, and two 64x64 tanh networks.
ENVS, STEPS, EPOCHS, MINIBATCH = 16, 128, 4, 256
BATCH = ENVS * STEPS
PPO = {"frames_per_batch": BATCH, "minibatch_size": MINIBATCH, "epochs": EPOCHS, "hidden": (64, 64)}
PPO |= {"lr": 3e-4, "gamma": 0.99}


def torchrl_ppo(compile, device):
    from tensordict.nn import TensorDictModule
    from torchrl.collectors import Collector
    from torchrl.envs import GymEnv, SerialEnv
    from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    env = SerialEnv(ENVS, lambda: GymEnv("CartPole-v1", categorical_action_encoding=True))
    net = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
    choice = torch.distributions.Categorical
    actor = ProbabilisticActor(net, ["logits"], distribution_class=choice, return_log_prob=True)
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]))
    loss = ClipPPOLoss(actor, critic, loss_critic_type="l2", normalize_advantage=True).to(device)
    gae = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4, fused=True)
    devices = {"policy_device": device, "storing_device": device}
    batches = iter(Collector(env, actor, frames_per_batch=BATCH, compile_policy=compile, **devices))
    forward = torch.compile(loss) if compile else loss

    def run():
        with torch.no_grad():
            flat = gae(next(batches)).reshape(-1)
        for _ in range(EPOCHS):
            for rows in torch.randperm(BATCH).split(MINIBATCH):
                out = forward(flat[rows])
                (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()

    return run


def rejax_ppo(frames, device):
    """One compiled call trains a fresh agent for all the frames."""
    import jax
    import rejax

    agent = rejax.PPO.create(
        env="CartPole-v1",
        agent_kwargs={"hidden_layer_sizes": (64, 64), "activation": "tanh"},
        num_envs=ENVS,
        num_steps=STEPS,
        num_epochs=EPOCHS,
        num_minibatches=BATCH // MINIBATCH,
        total_timesteps=frames,
        eval_freq=frames,
        learning_rate=3e-4,
        max_grad_norm=0.5,
    ).replace(eval_callback=lambda *arguments: ())
    train, key = jax.jit(agent.train), jax.random.PRNGKey(0)
    return lambda: jax.block_until_ready(train(key))


def ppo():
    theirs = {"n_steps": STEPS, "n_epochs": EPOCHS, "batch_size": MINIBATCH}
    found = contenders("PPO", "CartPole-v1", ENVS, 2 * BATCH, PPO, theirs)

    def twice(compile, device):
        run = torchrl_ppo(compile, device)
        return lambda: (run(), run())

    found["canter, captured, 2 workers"] = partial(found["canter, captured"], num_workers=2)
    found |= on_threads("TorchRL, compiled", partial(twice, True))
    found |= on_threads("TorchRL, eager", partial(twice, False))
    return Workload(2 * BATCH, found, {"Stable-Baselines3": 4, "TorchRL": 10})


def native_ppo():
    frames = 32 * BATCH
    mine = partial(canter, "PPO", "native/CartPole-v1", frames, PPO | {"num_envs": ENVS})
    found = {"canter, captured": partial(mine, compile=True), "rejax": partial(rejax_ppo, frames)}
    return Workload(frames, found, {"rejax": 1})


def sac():
    """One env, an update of 256 rows for each frame, 256x256 ReLU networks, and two critics."""
    ours = {"frames_per_batch": 16, "minibatch_size": 256, "updates_per_frame": 1}
    ours |= {"hidden": (256, 256), "num_critics": 2, "warmup_frames": 1024}
    theirs = {"train_freq": 16, "gradient_steps": 16, "batch_size": 256, "learning_starts": 1024}
    found = contenders("SAC", "HalfCheetah-v5", 1, 64, ours, theirs)
    found["canter, captured, 2 threads"] = partial(found["canter, captured"], num_threads=2)
    return Workload(64, found, {"Stable-Baselines3": 3, "SBX": 1.1})


def dqn():
    """One env, an update of 128 rows for each 4 frames, and a plain 64x64 ReLU network."""
    ours = {"frames_per_batch": 64, "minibatch_size": 128, "updates_per_frame": 0.25}
    ours |= {"hidden": (64, 64), "double": False, "dueling": False, "replay": {"n_steps": 1}}
    ours |= {"warmup_frames": 1024, "target_every": 250, "final_epsilon": 0.05}
    ours |= {"schedule": {"frames": 1024}, "loss_kwargs": {"loss_function": "smooth_l1"}}
    theirs = {"train_freq": 64, "gradient_steps": 16, "batch_size": 128, "learning_starts": 1024}
    theirs |= {"target_update_interval": 1000, "exploration_initial_eps": 0.05}
    theirs |= {"exploration_final_eps": 0.05, "policy_kwargs": {"net_arch": [64, 64]}}
    found = contenders("DQN", "CartPole-v1", 1, 1024, ours, theirs)
    return Workload(1024, found, {"Stable-Baselines3": 5})


WORKLOADS = {
    "PPO, CartPole-v1": ppo(),
    "PPO, native/CartPole-v1": native_ppo(),
    "SAC, HalfCheetah-v5": sac(),
    "DQN, CartPole-v1": dqn(),
}
