"""What holds for every recipe. PPO's own file has the other kinds of spaces, and agents."""

import math

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from torch import nn
from toys import ROOT, TRAINERS, Squad
from without_canter import open_export

from canter._errors import UsageError
from canter.collectors import Collector
from canter.data import write_minari
from canter.envs import GymWrapper
from canter.modules import set_recurrent_mode
from canter.objectives import ClipPPOLoss, REDQLoss, SACLoss, TD3Loss
from canter.trainers import export_policy, load_policy

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")
RECALL = f"{ROOT}/examples/memory_env.py:Recall"


class Steer(gymnasium.Env):
    """Two moves of at most 1, and then a reward for nearness to a goal at -1.5 or 1.5 or beyond.

    Only bootstrapping can teach the first move. Random moves earn about -1.6.
    """

    observation_space = spaces.Dict(
        x=spaces.Box(-2, 2, (1,), np.float64),
        goal=spaces.Discrete(2, start=3),
        t=spaces.Box(0, 2, (1,)),
    )
    action_space = spaces.Box(10, 14, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t, self.goal = 0.0, 0, int(self.np_random.integers(2))
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.x, self.t = self.x + self.move(action), self.t + 1
        short = max(1.5 - self.x * (2 * self.goal - 1), 0)
        return self.observe(), -short * (self.t == 2), self.t == 2, False, {}

    def move(self, action):
        return float(action[0] - 12) / 2

    def observe(self):
        return {"x": np.array([self.x]), "goal": self.goal + 3, "t": np.float32([self.t])}


class Choose(Steer):
    """The same with choices, of which the last is never legal."""

    observation_space = spaces.Dict(action_mask=spaces.MultiBinary(4), **Steer.observation_space)
    action_space = spaces.Discrete(4, start=-1)

    def move(self, action):
        assert action != 2
        return action

    def observe(self):
        return super().observe() | {"action_mask": np.int8([1, 1, 1, 0])}


@pytest.fixture(scope="module", autouse=True)
def _datasets(tmp_path_factory):
    """Random steps, as Gymnasium gives them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(tmp_path_factory.mktemp("datasets")))
        for task in (Steer, Choose):
            env = GymWrapper(task(), categorical_action_encoding=True)
            env.set_seed(0)
            torch.manual_seed(0)
            legal = (lambda td: td.set("action", torch.randint(3, ()))) if task is Choose else None
            batch = Collector(env, legal, frames_per_batch=300).next()
            write_minari(
                f"{task.__name__.lower()}-v0",
                batch,
                observation_keys=list(task.observation_space),
                observation_space=task.observation_space,
                action_space=task.action_space,
            )
        yield


ON = {"total_frames": 4096, "frames_per_batch": 128, "lr": 1e-2, "hidden": [16]}
OFF = {"total_frames": 400, "minibatch_size": 64, "lr": 1e-2, "hidden": [32], "tau": 0.1}
STEADY = {"schedule": {"lr": "constant"}}
DQN = STEADY | {"total_frames": 1024, "updates_per_frame": 0.5, "exploration_fraction": 1}
CQL = OFF | {"total_frames": 200, "dataset": "steer-v0", "penalty": 0.1, "num_random": 2}
NO_TARGET = {key: x for key, x in OFF.items() if key != "tau"}
RAINBOW = {"distribution": "categorical", "value_range": [-4, 0], "atoms": 9, "noisy": True}
RAINBOW |= {"replay": {"prioritized": True}}
CASES = {
    "ppo-kl": ("ppo", Steer, ON | {"objective": "kl", "total_frames": 2048}),
    "ppo-plain": ("ppo", Choose, ON | {"objective": "plain", "total_frames": 1024}),
    "a2c": ("a2c", Choose, ON),
    "a2c-box": ("a2c", Steer, ON | {"lr": 3e-2}),
    "reinforce": ("reinforce", Choose, ON),
    "dqn": ("dqn", Choose, OFF | DQN),
    "dqn-plain": (
        "dqn",
        lambda: GymWrapper(Choose()),  # with one-hot actions
        OFF
        | {"double": False, "dueling": False, "target_every": 10}
        | DQN
        | {"replay": {"n_steps": 1, "prioritized": True, "compact": True}},
    ),
    "ddpg": ("ddpg", Steer, OFF | {"normalize_observations": True}),
    "td3": (
        "td3",
        Steer,
        OFF
        | {
            "total_frames": 640,
            "lr": 3e-3,
            "exploration_noise": 0.3,
            "replay": {"prioritized": True, "on_disk": True},
        },
    ),
    "sac": ("sac", Steer, OFF | {"alpha": 0.1, "num_envs": 2}),
    "sac-discrete": ("sac", Choose, OFF | {"total_frames": 1280}),
    "redq": ("redq", Steer, OFF | {"updates_per_frame": 1.5, "policy_every": 2, "num_critics": 3}),
    "iql": ("iql", Steer, OFF | {"total_frames": 200, "dataset": "steer-v0", "temperature": 10}),
    "iql-discrete": ("iql", Choose, OFF | {"total_frames": 200, "dataset": "choose-v0"}),
    "crossq": ("crossq", Steer, NO_TARGET | STEADY | {"policy_every": 1, "lr": 3e-3, "alpha": 0.1}),
    "tqc": ("tqc", Steer, OFF | {"alpha": 0.1, "quantiles": 5, "dropped_quantiles": 1}),
    "simba-droq": (
        "sac",
        Steer,
        OFF | {"alpha": 0.1, "architecture": "simba", "hidden": [8], "critic_dropout": 0.01},
    ),
    "pqn": ("pqn", Choose, ON | {"total_frames": 2048, "minibatch_size": 32, "final_epsilon": 0.5}),
    "rainbow": ("dqn", Choose, OFF | DQN | RAINBOW),
    "qr-dqn": ("dqn", Choose, OFF | DQN | {"distribution": "quantile", "atoms": 5}),
    "td3_bc": ("td3_bc", Steer, OFF | {"total_frames": 300, "dataset": "steer-v0", "alpha": 10}),
    "cql-discrete": (
        "cql",
        Choose,
        OFF | {"total_frames": 200, "dataset": "choose-v0", "penalty": 0.1},
    ),
    "cql": ("cql", Steer, CQL),
    "cql-lagrange": (
        "cql",
        Steer,
        CQL | {"lagrange_threshold": 5},
    ),
}


def make(case, **changes):
    algorithm, env, settings = CASES.get(case, (case, None, {}))
    settings = {"env": env, "progress": False, "eval_every": 0} | settings | changes
    return TRAINERS[algorithm](**settings)


def short(case, **changes):
    """A run with a few updates."""
    algorithm = CASES[case][0]
    frames = {"total_frames": 256}
    if algorithm not in ("ppo", "a2c", "reinforce", "pqn"):
        frames = {"total_frames": 48, "frames_per_batch": 16, "updates_per_frame": 0.25}
    with make(case, **frames | changes) as trainer:
        trainer.train()
    return trainer


@pytest.mark.parametrize("case", CASES)
def test_it_learns_a_tiny_task(case):
    with make(case) as trainer:
        before = trainer.evaluate(20).mean_return
        trainer.train()
        assert before < -0.45 < -0.25 < trainer.evaluate(20).mean_return


@pytest.mark.parametrize("case", CASES)
def test_a_captured_run_follows_the_eager_one(case, compiled):
    eager, captured = (short(case, compile=on, lr=1e-3) for on in (False, True))
    assert captured.learner.captured
    assert compiled
    weights = (trainer.learner.state_dict()["loss"] for trainer in (eager, captured))
    torch.testing.assert_close(*weights, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    "case", ["reinforce", "dqn", "ddpg", "sac-discrete", "iql", "crossq", "rainbow", "pqn"]
)
def test_the_saved_policy_acts_as_the_trained_one(case, tmp_path):
    trainer = short(case, out=tmp_path)
    seen = GymWrapper(CASES[case][1](), categorical_action_encoding=True).observation_spec.rand([9])
    loaded = load_policy(tmp_path, env=CASES[case][1])
    assert loaded(seen.copy())["action"].equal(trainer.policy(seen.copy())["action"])
    if case in ("crossq", "rainbow"):  # batch statistics and noise must be off in the file too
        export_policy(tmp_path, file := tmp_path / "policy.pt2", env=CASES[case][1])
        observation = CASES[case][1]().reset(seed=0)[0]
        described, exported = open_export(str(file))
        inputs = {
            k: np.asarray([observation[k]], x["dtype"]) for k, x in described["inputs"].items()
        }
        assert exported(inputs)["action"][0] == pytest.approx(loaded.act(observation), abs=1e-5)


@pytest.mark.parametrize("recurrent", ["lstm", "gru", None])
def test_only_a_recurrent_ppo_remembers(recurrent):
    settings = ON | {"recurrent": recurrent, "sequence_length": 8, "recurrent_size": 8}
    with make("ppo", env=RECALL, env_kwargs={"delay": 2}, **settings) as trainer:
        trainer.train()
        score = trainer.evaluate(100).mean_return
    assert score == 1 if recurrent else abs(score) < 0.3


@pytest.mark.parametrize(("recurrent", "replay"), [("gru", {}), ("lstm", {"prioritized": True})])
def test_a_recurrent_dqn_remembers(recurrent, replay):
    settings = {"recurrent": recurrent, "sequence_length": 4, "recurrent_size": 8, "replay": replay}
    settings |= {"total_frames": 1536, "lr": 5e-3, "schedule": {"lr": "constant"}}
    with make("dqn", env=RECALL, env_kwargs={"delay": 2}, **settings) as trainer:
        trainer.train()
        assert trainer.evaluate(50).mean_return == 1


@pytest.mark.parametrize("env", ["CartPole-v1", Squad])
def test_recurrent_ppo_rescores_its_own_actions_exactly(env, compiled):
    """With no learning, a ratio other than 1 would mean that training sees another memory."""
    settings = {"recurrent": "gru", "sequence_length": 4, "lr": 1e-30, "compile": True}
    with make("ppo", env=env, total_frames=1024, frames_per_batch=512, **settings) as trainer:
        for weight in trainer.policy.parameters():
            weight.data.normal_(0, 0.3)
        assert abs(trainer.train()["kl_approx"]) < 1e-6
        assert trainer.learner.captured
        with set_recurrent_mode(), pytest.raises(UsageError, match="needs a sequence_length"):
            trainer.learner.fit(trainer.batch, epochs=1, minibatch_size=8)


class Seen(Steer):
    observation_space = spaces.Dict(camera=spaces.Box(0, 255, (18, 18), np.uint8))

    def observe(self):
        return {"camera": np.full((18, 18), 100 * self.goal + self.t, np.uint8)}


def test_every_critic_learns_its_own_image_encoder():
    with make("sac", env=Seen, total_frames=8, frames_per_batch=4, num_threads=1) as trainer:
        before = {k: x.clone() for k, x in trainer.learner.loss.named_parameters()}
        trainer.train()
    moved = {k: not x.equal(before[k]) for k, x in trainer.learner.loss.named_parameters()}
    assert sum("features" in key for key in moved) >= 18
    assert all(moved.values())


def test_several_boxes_of_any_shape_are_one_action():
    class Arm(Steer):
        action_space = spaces.Dict(
            a=spaces.Box(np.float32([[0, -5]]), np.float32([[1, -4]])), b=spaces.Box(2, 3, ())
        )

        def move(self, action):
            return float(action["b"]) - 2.5

    actions = short("td3", env=Arm, exploration_noise=5).replay[:]["action"]
    assert (actions.shape[-1], actions.min(), actions.max()) == (3, -1, 1)


def test_updates_follow_the_frames():
    trainer = short("td3", total_frames=64, warmup_frames=20, updates_per_frame=0.3)
    assert (trainer.learner.updates, len(trainer.replay)) == (13, 64)
    steps = [next(iter(p.optimizer.state.values()))["step"] for p in trainer.learner.phases]
    assert steps == [13, 7]


def test_schedules_end_at_their_frames():
    seen = []
    schedule = {"lr": "cosine", "final_lr": 0.5, "frames": 256}
    with make("dqn", total_frames=384, exploration_fraction=0.5, schedule=schedule) as trainer:
        trainer.add_hook("update", lambda t: seen.append((t.metrics["lr"], t.metrics["epsilon"])))
        trainer.train()
    rates = [0.01 * (0.75 + math.cos(math.pi * min(n, 4) / 4) / 4) for n in range(6)]
    assert np.allclose(seen, list(zip(rates, [0.51, *[0.02] * 5], strict=True)))


class Gated(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.inner, self.outer = nn.Linear(in_features, 8), nn.Linear(4, out_features)

    def forward(self, x):
        assert x.ndim == 2
        return self.outer(nn.functional.glu(self.inner(x)))


class OnlyX(nn.Module):
    def __init__(self, specs):
        super().__init__()
        self.place, self.lift = list(specs).index("x"), nn.LazyLinear(5)

    def forward(self, *observations):
        return self.lift(observations[self.place].float())


@pytest.mark.parametrize("case", ["a2c", "dqn", "sac", "td3", "cql"])
def test_a_users_network_and_encoder_are_trained_and_loaded(case, tmp_path):
    own = {"network": Gated, "encoder": OnlyX}
    fresh, trainer = make(case, **own), short(case, out=tmp_path, **own)
    kinds = {type(module) for module in trainer.policy.modules()}
    assert kinds >= {Gated, OnlyX}
    weights = zip(fresh.policy.parameters(), trainer.policy.parameters(), strict=True)
    assert not any(a.equal(b) for a, b in weights)
    loaded = load_policy(tmp_path, env=CASES[case][1], **own)
    torch.testing.assert_close(loaded.state_dict(), trainer.policy.state_dict(), atol=0, rtol=0)


def with_decay(kind):
    class Decayed(kind):
        def __init__(self, *args, decay=1e6, **kwargs):
            super().__init__(*args, **kwargs)
            self.decay = decay

        def forward(self, batch):
            assert "reward" in batch["next"]
            size = sum(weight.square().sum() for weight in self.actor_network.parameters())
            return super().forward(batch).set("loss_decay", self.decay * size)

    return Decayed


@pytest.mark.parametrize(("case", "kind"), [("ppo-plain", ClipPPOLoss), ("sac", SACLoss)])
def test_a_term_of_the_users_loss_is_minimised(case, kind):
    def size(decay):
        trainer = short(case, loss=with_decay(kind), loss_kwargs={"decay": decay})
        assert (trainer.metrics["loss_decay"] > 0) == (decay > 0)
        return sum(weight.square().sum() for weight in trainer.policy.parameters())

    assert size(1e6) < 0.95 * size(0)


def test_a_users_loss_may_choose_the_weight_of_entropy():
    with_floor = short("sac", loss=lambda *nets, **own: SACLoss(*nets, min_alpha=0.1, **own))
    assert with_floor.learner.loss.alpha.item() >= 0.1 - 1e-6
    from_low = short("redq", loss=lambda *nets, **own: REDQLoss(*nets, alpha_init=1e-3, **own))
    assert from_low.learner.loss.alpha < 0.01


class Noisy(nn.Sequential):
    def __init__(self, inputs, outputs):
        frozen = nn.BatchNorm1d(inputs).eval()
        super().__init__(frozen, nn.BatchNorm1d(inputs), nn.Dropout(), nn.Linear(inputs, outputs))
        nn.init.constant_(self[3].bias, 0.5)


def test_dropout_cannot_spoil_an_on_policy_ratio():
    with pytest.warns(UserWarning, match="BatchNorm1d stays in eval mode"):
        assert abs(short("ppo-plain", network=Noisy, lr=1e-30).metrics["kl_approx"]) < 1e-6


def test_off_policy_only_updates_are_in_training_mode():
    trainer = short("sac", network=Noisy, num_envs=1, lr=1e-30)
    loss = trainer.learner.loss
    nets = [module for module in loss.modules() if isinstance(module, Noisy)]
    assert [net[0].num_batches_tracked for net in nets] == [0] * 5
    assert not any(module.training for net in nets for module in net)
    assert nets[0][1].num_batches_tracked == trainer.learner.updates  # a target's pass is not one
    assert all((net[3].bias == 0.5).all() for net in nets)


def with_weight(term):
    class Weighted(TD3Loss):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.weight = nn.Parameter(torch.ones(()))

    def weighted(self, batch):
        return getattr(TD3Loss, term)(self, batch) + self.weight

    return type("Weighted", (Weighted,), {term: weighted})


def test_a_parameter_of_the_users_loss_is_trained():
    assert short("td3", loss=with_weight("loss_qvalue")).learner.loss.weight < 1


def test_the_kl_penalty_adapts_once_for_each_batch():
    trainer = short("ppo-kl", lr=1e-30, minibatch_size=32)
    assert trainer.learner.loss.beta == 0.25


@pytest.mark.parametrize("prioritized", [False, True])
def test_recurrent_dqn_draws_the_ends_of_long_episodes_too(prioritized):
    settings = {"recurrent": "gru", "recurrent_size": 1, "sequence_length": 8, "num_envs": 2}
    settings |= {
        "replay": {"prioritized": prioritized, "capacity": 190, "n_steps": 1},
        "env": RECALL,
    }
    with make("dqn", env_kwargs={"delay": 31}, **settings) as trainer:
        for _ in range(4):  # an episode in each env
            trainer._data._store(trainer.collector.next())
    sample = trainer.replay.sample(80_000)
    real, slots = sample["collector", "mask"], sample["index"]
    assert ((slots.diff() % 190 == 2) | ~real[:, 1:]).all()
    assert not (sample["next", "done"][:, :-1, 0] & real[:, 1:]).any()
    counts = slots[real].bincount()
    assert counts.min() > 0.35 * counts.median()


class Shadowed(Steer):
    observation_space = spaces.Dict(index=spaces.Discrete(2), advantage=spaces.Discrete(2))


class Unchanged(TD3Loss):
    def forward(self, batch):
        return super().forward(batch)


class Copying(SACLoss):
    def forward(self, batch):
        return super().forward(batch.copy())


class Both(Steer):
    action_space = spaces.Dict(gear=spaces.Discrete(2), steer=spaces.Box(0, 1))


class Broken(Steer):
    observation_space = spaces.Dict(Steer.observation_space.spaces | {"x": spaces.Box(0, 1, (2,))})


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("dqn", {"env": Steer}, "needs one Discrete action, .* handle it: ppo, .*, sac, .*, redq$"),
        ("td3", {"env": Choose}, "has discrete actions; .*: ppo, a2c, reinforce, pqn, dqn, sac$"),
        ("sac", {"env": Both}, "Categorical action and a Bounded action; .*: ppo, a2c, reinforce"),
        ("dqn", {"env": Squad}, "a single agent .* has several agents.*: ppo, .*, pqn, qmix$"),
        ("pqn", {"env": Steer}, "needs one Discrete action, but the env has continuous actions"),
        ("qmix", {"env": Choose}, "needs one group of agents"),
        ("crossq", {"tau": 0.1}, "no use for tau"),
        ("cql-discrete", {"num_random": 2}, "no use for num_random"),
        ("ppo", {"env": Choose, "central_critic": True}, "groups of agents"),
        ("dqn", {"distribution": "categorical"}, "value_range=.* go together"),
        ("sac", {"architecture": "simba", "hidden": [8, 16]}, "equal hidden sizes"),
        ("sac", {"critic_dropout": 0.1, "network": nn.Linear}, "network replaces"),
        ("dqn", {"replay": {"hindsight": "final"}}, "observes achieved_goal and desired_goal"),
        ("sac", {"warmup_frames": 400}, "leaves nothing"),
        ("sac", {"replay": {"capacity": 4}}, "cannot hold one batch"),
        ("redq", {"subset_size": 4}, "cannot exceed num_critics"),
        ("a2c", {"epochs": 2}, 'unknown key "epochs"'),
        ("a2c", {"recurrent": "gru", "num_envs": 16}, "sequence_length=256"),
        ("dqn", {"recurrent": "gru", "sequence_length": 5}, "multiple of sequence_length=5"),
        ("iql", {"dataset": None}, "give dataset=ID"),
        ("iql", {"dataset": "stear-v0"}, 'no dataset "stear-v0".*steer-v0'),
        ("iql", {"env": Broken}, r'"x" in the dataset steer-v0 has shape \[1\], but .* \[2\]'),
        ("iql", {"env": Choose}, '"action" in the dataset steer-v0 has values that are not among'),
        ("iql", {"env": "Pendulum-v1"}, 'has no observation "observation"'),
        ("cql", {"num_workers": 2}, "takes no num_workers"),
        ("sac", {"network": OnlyX}, r"called as network\(in_features, out_features\)"),
        ("sac", {"network": lambda i, o: nn.Linear(i, 7)}, "gives 7 features, not 2"),
        ("sac", {"encoder": lambda specs: 3}, "makes a torch.nn.Module"),
        ("sac", {"loss_kwargs": {"fixed_alfa": True}}, "fixed_alfa.*fixed_alpha"),
        ("sac", {"env": Shadowed}, 'the observation "index" has a name'),
        ("a2c", {"env": Shadowed}, 'the observation "advantage" has a name'),
        ("td3", {"loss": Unchanged}, "never calls your loss's forward"),
        ("td3", {"loss": with_weight("loss_actor")}, 'would never train "weight"'),
        ("sac", {"loss": Copying, "replay": {"prioritized": True}}, "into the very batch"),
        ("td3", {"loss": with_decay(TD3Loss)}, 'would never minimise "loss_decay"'),
    ],
)
def test_mistakes_are_named(case, changes, message):
    with pytest.raises(UsageError, match=message), make(case, **changes) as trainer:
        trainer.train()


def test_an_offline_run_goes_on_only_with_its_own_dataset():
    state = short("iql").state_dict()
    with pytest.raises(UsageError, match="not the one that this run has learned from"):
        make("iql", reward_scale=2).load_state_dict(state)


def test_the_temperature_of_iql_follows_the_rewards_unless_it_is_given():
    def temperature(**changes):
        with make("iql", **{"temperature": None} | changes) as trainer:
            return trainer.algorithm.loss.temperature.item(), trainer.replay[:]["next", "reward"]

    found, rewards = temperature()
    assert found == pytest.approx(1.5 / rewards.square().mean().item() ** 0.5)
    assert temperature(reward_scale=100)[0] == pytest.approx(found / 100)
    assert temperature(temperature=0)[0] == 0
    assert temperature(loss_kwargs={"temperature": 2})[0] == 2


@pytest.mark.filterwarnings("error:.*runs eagerly")
def test_the_self_checks_jitter_trips_no_check_of_the_discount():
    settings = {"compile": True, "warmup_frames": 1000, "total_frames": 1200}
    settings |= {"replay": {"n_steps": 3}, "minibatch_size": 128}
    with TRAINERS["crossq"]("Pendulum-v1", progress=False, **settings) as trainer:
        trainer.train()
    assert trainer.learner.updates == 200


def test_a_policy_names_the_observation_that_it_lacks():
    with pytest.raises(KeyError, match="needs the observation 'goal'"):
        make("sac").policy(TensorDict(x=torch.zeros(1)))
