"""The rows of the learning table."""

import re
from dataclasses import KW_ONLY, dataclass
from pathlib import Path

RESULTS = Path(__file__).parent / "learning.jsonl"
EXAMPLES = Path(__file__).parent.parent / "examples"
RECALL, BITS = f"{EXAMPLES}/memory_env.py:Recall", f"{EXAMPLES}/bit_flipping.py:BitFlipping"
SPREAD, CHOICES = "pettingzoo/mpe2.simple_spread_v4", "env_kwargs.continuous_actions=false"
RAINBOW = "distribution=categorical value_range=[0,25] noisy=true replay.prioritized=true"
PLAIN = "double=false dueling=false replay.n_steps=1"


@dataclass(frozen=True)
class Row:
    job: str
    algorithm: str
    env: str
    settings: str = ""
    target: float | None = None
    published: str = ""
    _: KW_ONLY
    at_most: bool = False  # the score must stay under the target
    goals: bool = False  # the score is the percentage of goals that are reached
    of_data: float | None = None  # the target, as a multiple of the dataset's mean return
    start: "Row | None" = None  # whose policy it starts from
    peer: str = ""  # the library that runs it, if that is not canter
    rival: "Row | None" = None  # whose median is the target

    @property
    def label(self):
        return re.split(r"[:.]|MinAtar/", self.env)[-1]

    @property
    def dataset(self):
        return (found := re.search(r"dataset=(\S+)", self.settings)) and found[1]

    @property
    def command(self):
        start = f"init_from={self.start.algorithm}" if self.start else ""
        return " ".join(f"{self.peer} {self.algorithm} {self.settings} {start}".split())

    @property
    def short(self):
        text = self.command.replace(RAINBOW, "as Rainbow").replace(CHOICES, "with choices")
        text = text.replace(PLAIN, "plain").replace(PUSH, "").replace(HOPPER, "in 20k updates")
        return re.sub(r" (total_frames|dataset|hidden|num_envs)=\S+", "", text)

    def __str__(self):
        return f"{self.command} {self.label}"


PUSH = "total_frames=4e5 hidden=[128,128,128] updates_per_frame=0.5"
HOPPER = "dataset=hopper/half-v0 total_frames=2e4"
CLONED = Row("datasets", "bc", "Hopper-v5", HOPPER, of_data=0.9)
TEAM_FRAMES = 120_000


def rainbow(game):
    plain = Row("minatar", "dqn", f"MinAtar/{game}-v1", PLAIN)
    return [plain, Row("minatar", "dqn", plain.env, RAINBOW, rival=plain)]


def teams(env):
    frames, choices = f"total_frames={TEAM_FRAMES}", CHOICES * (env != SPREAD)
    mappo, qmix = (Row("teams", name, env, peer="BenchMARL") for name in ("mappo", "qmix"))
    return [
        Row("teams", "ppo", env, frames),
        Row("teams", "ppo", env, f"{frames} central_critic=true", rival=mappo),
        mappo,
        Row("teams", "qmix", env, f"{frames} {choices}", rival=qmix),
        qmix,
    ]


ROWS = [
    Row("control", "ppo", "CartPole-v1", "", 475, "500 at 100k"),
    Row("control", "a2c", "CartPole-v1", "", 475, "500 at 500k"),
    Row("control", "reinforce", "CartPole-v1", "", 475),
    Row("control", "pqn", "CartPole-v1", "", 475, "495 at 500k"),
    Row("control", "dqn", "CartPole-v1", "", 475, "500 at 50k"),
    Row("control", "sac", "CartPole-v1", "", 475),
    Row("control", "pqn", "Acrobot-v1", "", -100, "-96 at 500k"),
    Row("control", "ppo", "Pendulum-v1", "", -250, "-172 at 100k"),
    Row("control", "sac", "Pendulum-v1", "", -200, "-157 at 20k"),
    Row("control", "td3", "Pendulum-v1", "", -200, "-152 at 20k"),
    Row("control", "ddpg", "Pendulum-v1", "", -200, "-152 at 20k"),
    *(Row("control", name, "Pendulum-v1", "", -200) for name in ("redq", "crossq", "tqc")),
    Row("control", "ppo", "LunarLander-v3", "total_frames=1e6", 200, "242 at 1M"),
    Row("control", "dqn", "LunarLander-v3", "", 200, "154 at 100k"),
    Row("control", "ppo", f"{EXAMPLES}/my_env.py:MyEnv"),
    Row("memory", "ppo", RECALL, "total_frames=4e4"),
    Row("memory", "ppo", RECALL, "recurrent=lstm total_frames=4e4", 0.95),
    Row("memory", "ppo", RECALL, "recurrent=gru total_frames=4e4", 0.95),
    Row("memory", "dqn", RECALL, "recurrent=gru total_frames=1e4", 0.95),
    Row("mujoco", "ppo", "Hopper-v5", "total_frames=1e6", 2000, "2,410 at 1M"),
    Row("mujoco", "sac", "HalfCheetah-v5", "", 4000, "6,156"),
    Row("mujoco", "crossq", "HalfCheetah-v5", "", 8000, "8,112"),
    Row("mujoco", "crossq", "Hopper-v5", "", 2700, "2,764"),
    Row("mujoco", "crossq", "Walker2d-v5", "", 3500, "3,914"),
    Row("mujoco", "crossq", "dmc/cheetah-run", "", 600),
    Row("minatar", "dqn", "MinAtar/Breakout-v1", "", 9, "9"),
    Row("minatar", "dqn", "MinAtar/Freeway-v1", "", 48, "48"),
    Row("minatar", "dqn", "MinAtar/SpaceInvaders-v1", "", 33, "33"),
    *(row for game in ("Breakout", "Freeway", "SpaceInvaders") for row in rainbow(game)),
    Row("minatar", "ppo", "MinAtar/Breakout-v1", "", 20, "23 at 10M"),
    Row("goals", "dqn", BITS, "", 90, goals=True),
    Row("goals", "dqn", BITS, "replay.hindsight=null", 10, goals=True, at_most=True),
    Row("goals", "tqc", "FetchReach-v4", "total_frames=2e4 hidden=[64,64]", 95, goals=True),
    Row("goals", "sac", "FetchPush-v4", PUSH, 80, goals=True),
    *(row for env in ("vmas/navigation", "vmas/balance", SPREAD) for row in teams(env)),
    Row("datasets", "iql", "Pendulum-v1", "dataset=pendulum/mixed-v0", of_data=1),
    Row("datasets", "cql", "Pendulum-v1", "dataset=pendulum/mixed-v0", of_data=1),
    Row("datasets", "cql", "CartPole-v1", "dataset=cartpole/half-v0", of_data=1),
    CLONED,
    Row("datasets", "td3_bc", "Hopper-v5", HOPPER, of_data=1),
    Row("datasets", "iql", "Hopper-v5", HOPPER, of_data=1),
    Row("datasets", "iql", "Hopper-v5", "dataset=hopper/half-v0", of_data=1),
    Row("datasets", "ppo", "Hopper-v5", "total_frames=3e5", of_data=1, start=CLONED),
]
