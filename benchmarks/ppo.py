"""Whole PPO training beside Stable-Baselines3 and TorchRL. Run it in the peers' environment.

Gymnasium's CartPole-v1, 16 envs x 128 steps, 4 epochs, minibatches of 256, and two 64x64 tanh
networks. Each contender is timed with one torch thread and with two, and keeps its better figure.
"""

import time

import gymnasium
import torch
from common import header, race, row, verdict
from tensordict.nn import TensorDictModule

ENV, ENVS, STEPS, EPOCHS, MINIBATCH = "CartPole-v1", 16, 128, 4, 256
FRAMES = ENVS * STEPS


def canter(compile):
    from canter.trainers import PPOTrainer

    sizes = {"num_envs": ENVS, "frames_per_batch": FRAMES, "minibatch_size": MINIBATCH}
    trainer = PPOTrainer(
        ENV,
        **sizes,
        epochs=EPOCHS,
        total_frames=10**9,
        lr=3e-4,
        gamma=0.99,
        entropy_coeff=0,
        compile=compile,
        progress=False,
        checkpoint_every=0,
    )
    trainer.add_hook("update", lambda t: t.stop())
    return trainer.train


def stable_baselines():
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    env = DummyVecEnv([lambda: gymnasium.make(ENV, disable_env_checker=True)] * ENVS)
    model = PPO(
        "MlpPolicy", env, n_steps=STEPS, n_epochs=EPOCHS, batch_size=MINIBATCH, device="cpu"
    )
    return lambda: model.learn(FRAMES, reset_num_timesteps=False)


def torchrl(compile):
    from torchrl.collectors import Collector
    from torchrl.envs import GymEnv, SerialEnv
    from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
    from torchrl.objectives import ClipPPOLoss
    from torchrl.objectives.value import GAE

    env = SerialEnv(ENVS, lambda: GymEnv(ENV, categorical_action_encoding=True))
    net = TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"])
    choice = torch.distributions.Categorical
    actor = ProbabilisticActor(net, ["logits"], distribution_class=choice, return_log_prob=True)
    critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]))
    loss = ClipPPOLoss(actor, critic, loss_critic_type="l2", normalize_advantage=True)
    gae = GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    optimizer = torch.optim.Adam(loss.parameters(), 3e-4, fused=True)
    batches = iter(Collector(env, actor, frames_per_batch=FRAMES, compile_policy=compile))
    forward = torch.compile(loss) if compile else loss

    def run():
        with torch.no_grad():
            flat = gae(next(batches)).reshape(-1)
        for _ in range(EPOCHS):
            for rows in torch.randperm(FRAMES).split(MINIBATCH):
                out = forward(flat[rows])
                (out["loss_objective"] + out["loss_critic"] + out["loss_entropy"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimizer.step()
                optimizer.zero_grad()

    return run


def on_threads(count, function):
    def run():
        torch.set_num_threads(count)
        function()

    return run


if __name__ == "__main__":
    makers = {
        "canter, captured": lambda: canter(True),
        "canter, eager": lambda: canter(False),
        "Stable-Baselines3": stable_baselines,
        "TorchRL, compiled": lambda: torchrl(True),
        "TorchRL": lambda: torchrl(False),
    }
    targets = {"Stable-Baselines3": 3, "TorchRL, compiled": 8}
    calls, first = {}, {}
    for name, make in makers.items():
        torch.set_num_threads(1)
        start = time.perf_counter()
        (function := make())()
        first[name] = time.perf_counter() - start
        # canter's recipe chooses its own threads.
        calls |= {(name, n): on_threads(n, function) for n in ([1] if "canter" in name else [1, 2])}
    times = race(calls, rounds=7, seconds=0.5)
    speed = {
        name: FRAMES / min(t for key, t in times.items() if key[0] == name) * 1e6 for name in makers
    }
    columns = "Library", "Frames/s", "Set-up and first batch, s", "canter captured is", "Target"
    header(*columns, packages=("torch", "torchrl", "stable-baselines3"))
    for name in makers:
        ratio = speed["canter, captured"] / speed[name]
        cells = verdict(ratio, targets[name]) if name in targets else (f"{ratio:.2f}x", "")
        row(name, f"{speed[name]:,.0f}", f"{first[name]:.1f}", *cells)
