import pytest
import torch
from tensordict import TensorDict
from toys import Squad

from canter.data import Categorical, Composite, Unbounded
from canter.envs import EnvBase
from canter.trainers import Trainer, load_policy

pytestmark = pytest.mark.filterwarnings("error:.*runs eagerly")


class TwoSteps(EnvBase):
    """The game of Rashid et al. (2018, section 5). No sum of values shows that 8 is to be had."""

    PAYOFFS = torch.tensor([[[0.0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]])

    def __init__(self):
        super().__init__()
        agents = Composite(observation=Unbounded((2, 3)), shape=(2,))
        self.observation_spec = Composite(agents=agents, state=Unbounded((3,)))
        self.action_spec = Composite(agents=Composite(action=Categorical(2, (2,)), shape=(2,)))
        self.reward_spec = Unbounded((1,))

    def _seen(self, stage, **more):
        self.stage, state = stage, torch.eye(3)[stage]
        agents = TensorDict(observation=state.expand(2, 3), batch_size=[2])
        return TensorDict(agents=agents, state=state, **more)

    def _reset(self, tensordict):
        return self._seen(0)

    def _step(self, tensordict):
        first, second = tensordict["agents", "action"].tolist()
        reward, done = self.PAYOFFS[self.stage, first, second, None], torch.tensor([self.stage > 0])
        return self._seen(self.stage or 1 + first, reward=reward, done=done)

    def _set_seed(self, seed):
        pass


def trained(algorithm, env, **settings):
    with Trainer(algorithm, env, progress=False, hidden=[16], compile=True, **settings) as trainer:
        trainer.train()
        return trainer.evaluate(4).mean_return


@pytest.mark.parametrize(("mixer", "score"), [("qmix", 8), ("vdn", 7)])
def test_only_a_mixer_that_reads_the_state_finds_the_best_of_the_two_step_game(mixer, score):
    settings = {"total_frames": 1280, "warmup_frames": 640, "updates_per_frame": 2, "lr": 1e-2}
    settings |= {"replay": {"n_steps": 1}}  # as in the paper, since every action here is random
    assert trained("qmix", TwoSteps, mixer=mixer, final_epsilon=1, **settings) == score


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("ppo", {"central_critic": True, "frames_per_batch": 128, "num_envs": 4}),
        (
            "pqn",
            {"share_params": False, "frames_per_batch": 128, "num_envs": 4, "minibatch_size": 32},
        ),
        ("qmix", {"recurrent": "gru", "sequence_length": 2, "updates_per_frame": 0.5}),
    ],
)
def test_each_agent_learns_its_cue(algorithm, settings, tmp_path):
    score = trained(
        algorithm, Squad, total_frames=1024, lr=1e-2, gamma=0.5, out=tmp_path, **settings
    )
    assert score == 3
    cues = torch.tensor([[1.0], [0], [1]])
    seen = TensorDict(agents=TensorDict(cue=cues, batch_size=[3]))
    assert load_policy(tmp_path, env=Squad)(seen)["agents", "action"].tolist() == [1, 0, 1]


@pytest.mark.parametrize(("env", "key"), [(TwoSteps, "state"), (Squad, ("agents", "cue"))])
@pytest.mark.parametrize("central", [False, True])
def test_only_a_central_critic_sees_more_than_its_agent(env, key, central):
    with Trainer("ppo", env, central_critic=central) as trainer:
        step, critic = env().reset(), trainer.algorithm.critic
        other = step.clone()
        other[key][-1] += 1  # the last agent's cue, or a part of the state
        values = [critic(own)["agents", "state_value"][0] for own in (step, other)]
        assert values[0].equal(values[1]) != central
        assert "state" not in trainer.policy.in_keys


@pytest.mark.parametrize("n_steps", [1, 5])
def test_a_team_that_is_cut_off_keeps_its_value_and_has_the_mean_reward(n_steps):
    env, options = "pettingzoo/mpe2.simple_spread_v4", {"num_envs": 1, "frames_per_batch": 25}
    options |= {"gamma": 0.5, "replay": {"n_steps": n_steps}}
    with Trainer("qmix", env, total_frames=25, progress=False, **options) as trainer:
        batches = []
        trainer.add_hook("batch", lambda own: batches.append(own.batch.clone()))
        trainer.train()
        stored, drawn = trainer.replay[:]["next"], trainer.replay.sample(100)
    assert stored["truncated"].flatten().tolist() == [False] * 24 + [True]
    assert not stored["terminated"].any()
    assert stored["agent", "mask"].all()
    torch.testing.assert_close(stored["reward"], batches[0]["next", "agent", "reward"].mean(-2))
    rewards, times = stored["reward"].flatten().tolist(), drawn["index"].flatten().tolist()
    sums = [sum(r / 2**k for k, r in enumerate(rewards[t : t + n_steps])) for t in times]
    assert drawn["next", "reward"].flatten().tolist() == pytest.approx(sums, rel=1e-5)


def test_the_mixer_starts_near_the_sum_of_the_values():
    with Trainer("qmix", "vmas/navigation", env_kwargs={"continuous_actions": False}) as trainer:
        steps = trainer.collector.next().reshape(-1)
        steps["agents", "chosen_action_value"] = values = torch.rand(len(steps), 4, 1)
        team = trainer.algorithm.loss.mixer_network(steps)["chosen_action_value"]
    torch.testing.assert_close(team, values.sum(-2), rtol=0.1, atol=0)


def test_a_mixer_that_reads_a_wide_state_keeps_its_values_among_the_returns():
    settings = {"total_frames": 3200, "warmup_frames": 1280, "updates_per_frame": 0.25}
    settings |= {"env_kwargs": {"continuous_actions": False}, "hidden": (32, 32)}
    with Trainer("qmix", "vmas/navigation", progress=False, **settings) as trainer:
        trainer.train()
        with torch.no_grad():
            steps = trainer.algorithm.loss.mixer_network(trainer.policy(trainer.replay[:]))
    # An agent earns its distance from its goal, at most 2.9. Torch's first weights gave over 100.
    assert steps["chosen_action_value"].abs().mean() < 5


@pytest.mark.parametrize("value", [-100.0, 0.0, 100.0])
def test_the_mixer_passes_gradients_to_values_of_any_sign(value):
    with Trainer("qmix", TwoSteps) as trainer:
        step = TwoSteps().reset()
        step["agents", "chosen_action_value"] = values = torch.full((2, 1), value).requires_grad_()
        trainer.algorithm.loss.mixer_network(step)["chosen_action_value"].backward()
    assert values.grad.min() >= 1
