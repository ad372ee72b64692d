"""Whole training, beside Stable-Baselines3, SBX, rejax, RLtools and TorchRL.

Within a workload every library has the same networks, minibatches and number of updates.
Evaluation and checkpoints are off. canter has its default settings, apart from those that define
the work. A peer that is built on torch or MKL runs on one thread and on two, and the better figure
counts. JAX uses every core by itself.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium
import torch

ENDLESS = 10**9
HERE = Path(__file__).resolve().parent


@dataclass
class Workload:
    frames: int  # in each call of a contender's function
    contenders: dict[str, Callable]  # given a device, each sets up and returns that function
    targets: dict[str, float]  # by peer, whose contenders' labels start with its name
    slow: Collection[str] = ("canter, eager",)  # the contenders that are called fewer times


def on_threads(label, make):
    """`make` takes the number of threads first."""
    return {f"{label}, 1 thread": partial(make, 1), f"{label}, 2 threads": partial(make, 2)}


def on_torch_threads(label, make):
    def made(threads, device):
        torch.set_num_threads(threads)
        train = make(device)

        def run():
            torch.set_num_threads(threads)
            train()

        return run

    return on_threads(label, made)


def new_trainer(algorithm, env, **settings):
    import canter.trainers

    kind = getattr(canter.trainers, f"{algorithm}Trainer")
    usual = {"total_frames": ENDLESS, "checkpoint_every": 0, "eval_every": 0}
    return kind(env, progress=False, **usual | settings)


def canter(algorithm, env, frames, settings, device, **more):
    with new_trainer(algorithm, env, device=str(device), **settings | more) as trainer:
        trainer.add_hook("update", lambda t: t.stop(), every=frames)
        while trainer.frames < settings.get("warmup_frames", 0):
            trainer.train()
        yield trainer.train


def canters(algorithm, env, frames, settings):
    """Only the first is judged. The others show what its cores and its compiler are worth."""
    default = partial(canter, algorithm, env, frames, settings)
    return {
        "canter": default,
        "canter, one core": partial(default, num_threads=1),
        "canter, eager": partial(default, compile=False),
    }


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
    shared = algorithm, env, envs, frames, theirs
    return {
        **canters(algorithm, env, frames, ours | {"num_envs": envs}),
        **on_torch_threads("Stable-Baselines3", partial(baselines, "stable_baselines3", *shared)),
        "SBX": partial(baselines, "sbx", *shared),
    }


def rltools_home():
    return Path(os.environ.get("RLTOOLS_VENV") or HERE.parent / ".venv-rltools").absolute()


def rltools(algorithm, steps, options, threads, device):
    """RLtools on Pendulum-v1, in a process of its own. A call is `steps` of its loop."""
    home = rltools_home()
    if not (python := home / "bin/python").exists():
        raise ImportError(f"RLtools is not installed in {home}; run make rltools")
    # Three layers are two hidden ones and the output. It cuts episodes off by its own count.
    network = {"HIDDEN_DIM": 64, "NUM_LAYERS": 3, "ACTIVATION_FUNCTION": "RELU"}
    options = options | {f"{net}_{k}": x for net in ("ACTOR", "CRITIC") for k, x in network.items()}
    options |= {"STEP_LIMIT": ENDLESS, "EPISODE_STEP_LIMIT": 200}
    job = json.dumps([algorithm, "Pendulum-v1", options])
    env = os.environ | dict.fromkeys(("MKL_NUM_THREADS", "OMP_NUM_THREADS"), str(threads))
    env["TMPDIR"] = str(home)  # where it keeps what it builds
    env["KMP_BLOCKTIME"] = "5"  # ms; idle threads would spin for 200, in the next contender's turn
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [python, HERE / "rltools_worker.py", job]
    with (
        tempfile.TemporaryFile("a+") as log,
        subprocess.Popen(command, env=env, stderr=log, **pipes) as worker,
    ):

        def run():
            print(steps, file=worker.stdin, flush=True)
            if not worker.stdout.readline():
                log.seek(0)
                raise RuntimeError(f"RLtools ended: {log.read().strip()[-80:]}")

        yield run


# PPO: 16 envs x 128 steps, 4 epochs, minibatches of 256, and two 64x64 tanh networks.
ENVS, STEPS, EPOCHS, MINIBATCH = 16, 128, 4, 256
BATCH = ENVS * STEPS
NATIVE_FRAMES = 32 * BATCH  # enough that making a fresh agent in each call costs rejax little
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


def rejax_training(frames):
    """A jitted function that trains a fresh agent for all the frames, and its argument."""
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
    return jax.jit(agent.train), jax.random.PRNGKey(0)


def rejax_ppo(frames, device):
    import jax

    train, key = rejax_training(frames)
    return lambda: jax.block_until_ready(train(key))


def ppo():
    theirs = {"n_steps": STEPS, "n_epochs": EPOCHS, "batch_size": MINIBATCH}
    found = contenders("PPO", "CartPole-v1", ENVS, 2 * BATCH, PPO, theirs)

    def twice(compile, device):
        run = torchrl_ppo(compile, device)
        return lambda: (run(), run())

    found |= on_torch_threads("TorchRL, compiled", partial(twice, True))
    found |= on_torch_threads("TorchRL, eager", partial(twice, False))
    slow = [label for label in found if "eager" in label]
    return Workload(2 * BATCH, found, {"Stable-Baselines3": 7}, slow)


def native_ppo():
    found = canters("PPO", "native/CartPole-v1", NATIVE_FRAMES, PPO | {"num_envs": ENVS})
    found["rejax"] = partial(rejax_ppo, NATIVE_FRAMES)
    return Workload(NATIVE_FRAMES, found, {"rejax": 2})


def sac():
    """One env, an update of 256 rows for each frame, 256x256 ReLU networks, and two critics."""
    ours = {"frames_per_batch": 16, "minibatch_size": 256, "updates_per_frame": 1}
    ours |= {"hidden": (256, 256), "num_critics": 2, "warmup_frames": 1024}
    theirs = {"train_freq": 16, "gradient_steps": 16, "batch_size": 256, "learning_starts": 1024}
    found = contenders("SAC", "HalfCheetah-v5", 1, 64, ours, theirs)
    return Workload(64, found, {"Stable-Baselines3": 4, "SBX": 1.8})


def crossq():
    """As SAC's, with batch renormalisation in all networks, and the actor in every third update."""
    ours = {"frames_per_batch": 16, "minibatch_size": 256, "updates_per_frame": 1, "num_envs": 1}
    ours |= {"hidden": (256, 256), "policy_every": 3, "warmup_frames": 1024}
    ours |= {"replay": {"n_steps": 1}, "schedule": {"lr": "constant"}}
    theirs = {"train_freq": 16, "gradient_steps": 16, "batch_size": 256, "learning_starts": 1024}
    theirs |= {"policy_delay": 3, "policy_kwargs": {"net_arch": [256, 256]}}
    found = canters("CrossQ", "HalfCheetah-v5", 96, ours)
    found["SBX"] = partial(baselines, "sbx", "CrossQ", "HalfCheetah-v5", 1, 96, theirs)
    return Workload(96, found, {"SBX": 1.5})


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
    return Workload(1024, found, {"Stable-Baselines3": 12})


SMALL = {"hidden": (64, 64), "activation": "relu"}


def small_ppo():
    """4 envs x 1,024 steps, 2 epochs, minibatches of 256, and two 64x64 ReLU networks."""
    ours = SMALL | {"num_envs": 4, "frames_per_batch": 4096, "epochs": 2, "minibatch_size": 256}
    theirs = {"N_ENVIRONMENTS": 4, "ON_POLICY_RUNNER_STEPS_PER_ENV": 1024}
    theirs |= {"N_EPOCHS": 2, "BATCH_SIZE": 256}
    found = canters("PPO", "Pendulum-v1", 4096, ours)
    found |= on_threads("RLtools", partial(rltools, "PPO", 1, theirs))  # a step is a whole batch
    return Workload(4096, found, {"RLtools": 1})


def small_sac():
    """One env, an update of 100 rows for each frame, 64x64 ReLU networks, and 10,000 rows kept."""
    ours = SMALL | {"num_envs": 1, "minibatch_size": 100, "updates_per_frame": 1, "num_critics": 2}
    ours |= {"warmup_frames": 100, "replay": {"capacity": 10_000}}
    theirs = {"N_ENVIRONMENTS": 1, "ACTOR_BATCH_SIZE": 100, "CRITIC_BATCH_SIZE": 100}
    theirs |= {"ACTOR_TRAINING_INTERVAL": 1, "CRITIC_TRAINING_INTERVAL": 1}
    theirs |= {"CRITIC_TARGET_UPDATE_INTERVAL": 1, "N_WARMUP_STEPS": 100}
    theirs |= {"REPLAY_BUFFER_CAP": 10_000}
    found = canters("SAC", "Pendulum-v1", 256, ours)
    # By default canter makes 16 updates after 16 frames. RLtools can only alternate.
    found["canter, 1 frame a batch"] = partial(found["canter"], frames_per_batch=1)
    found |= on_threads("RLtools", partial(rltools, "SAC", 256, theirs))  # a step is a frame
    return Workload(256, found, {"RLtools": 1.3})


def pong_env():
    """The env that canter makes of ALE/Pong-v5: four stacked grey 84x84 frames, each of 4 steps."""
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    env = gymnasium.make("ALE/Pong-v5", obs_type="grayscale", frameskip=1, disable_env_checker=True)
    env = gymnasium.wrappers.AtariPreprocessing(env, frame_skip=4)
    return gymnasium.wrappers.FrameStackObservation(env, 4)


def baselines_pong(subprocesses, device):
    """Its CnnPolicy is the Nature ConvNet, shared by linear heads, as canter's is."""
    import stable_baselines3
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    torch.set_num_threads(2)
    envs = SubprocVecEnv([pong_env] * 8, "fork") if subprocesses else DummyVecEnv([pong_env] * 8)
    settings = {"n_steps": STEPS, "n_epochs": EPOCHS, "batch_size": MINIBATCH}
    model = stable_baselines3.PPO("CnnPolicy", envs, device=str(device), **settings)
    model.policy.to(memory_format=torch.channels_last)

    def run():
        torch.set_num_threads(2)
        model.learn(8 * STEPS, reset_num_timesteps=False)

    yield run
    envs.close()


def pong():
    """8 envs x 128 steps, 4 epochs, minibatches of 256, and one Nature ConvNet under both heads."""
    ours = {"num_envs": 8, "frames_per_batch": 8 * STEPS, "epochs": EPOCHS}
    ours |= {"minibatch_size": MINIBATCH, "hidden": ()}
    found = canters("PPO", "ALE/Pong-v5", 8 * STEPS, ours)
    found["Stable-Baselines3, one process"] = partial(baselines_pong, False)
    found["Stable-Baselines3, subprocesses"] = partial(baselines_pong, True)
    return Workload(8 * STEPS, found, {"Stable-Baselines3": 1.5}, slow=list(found))


WORKLOADS = {
    "PPO, CartPole-v1": ppo(),
    "PPO, native/CartPole-v1": native_ppo(),
    "SAC, HalfCheetah-v5": sac(),
    "CrossQ, HalfCheetah-v5": crossq(),
    "DQN, CartPole-v1": dqn(),
    "Small PPO, Pendulum-v1": small_ppo(),
    "Small SAC, Pendulum-v1": small_sac(),
    "PPO, ALE/Pong-v5": pong(),
}
