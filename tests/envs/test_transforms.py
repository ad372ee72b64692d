import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict import TensorDict
from toys import Drift, Squad, assert_same, counting, general, seeded

from canter import envs
from canter._errors import SpecError, UsageError
from canter._storage.tree import load_tree, save_tree
from canter.data import Unbounded
from canter.envs import (
    Compose,
    GymEnv,
    GymWrapper,
    SerialEnv,
    StepCounter,
    Transform,
    TransformedEnv,
    check_env_specs,
)


class Rich(gymnasium.Env):
    """Something for every transform. It refuses illegal moves."""

    def __init__(self):
        self.observation_space = spaces.Dict(
            observation=spaces.Box(-3, 3, (2,), np.float64),
            cell=spaces.Discrete(4),
            pixels=spaces.Box(0, 255, (6, 8, 3), np.uint8),
            action_mask=spaces.MultiBinary(3),
        )
        self.action_space = spaces.Dict(
            action=spaces.Discrete(3), push=spaces.Box(-2, 2, (1,), np.float64)
        )
        self.strict = False

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.mask[action["action"]] or not self.strict
        reward = float(3 * self.np_random.normal() + action["push"][0])
        return self.observe(), reward, self.np_random.random() < 0.2, False, {}

    def observe(self):
        random = self.np_random
        self.mask = np.eye(3, dtype=np.int8)[random.integers(3)]
        return {
            "observation": random.uniform(-3, 3, 2),
            "cell": random.integers(4),
            "pixels": random.integers(256, size=(6, 8, 3), dtype=np.uint8),
            "action_mask": self.mask,
        }


def rich():
    return GymWrapper(Rich(), categorical_action_encoding=True)


OBS = ["observation"]
TRANSFORMS = {
    "StepCounter": lambda: StepCounter(3),
    "InitTracker": envs.InitTracker,
    "RewardSum": envs.RewardSum,
    "RewardScaling": lambda: envs.RewardScaling(1, -2),
    "RewardClipping": lambda: envs.RewardClipping(-1, 1),
    "ClipTransform": lambda: envs.ClipTransform(OBS, ["clipped"], ["push"], low=-1, high=1),
    "SignTransform": envs.SignTransform,
    "DoubleToFloat": envs.DoubleToFloat,
    "ObservationNorm": lambda: envs.ObservationNorm(1, 2, OBS, in_keys_inv=["push"]),
    "VecNorm": lambda: envs.VecNorm(decay=0.9),
    "CatTensors": lambda: envs.CatTensors(["observation", "cell"], unsqueeze_if_oor=True),
    "CatFrames": lambda: envs.CatFrames(3, -1, padding="constant", padding_value=7),
    "FlattenObservation": lambda: envs.FlattenObservation(-3, -2),
    "UnsqueezeTransform": lambda: envs.UnsqueezeTransform(-1, in_keys="cell", in_keys_inv="push"),
    "RenameTransform": lambda: Compose(
        StepCounter(),
        envs.ActionMask(),
        envs.RenameTransform(["step_count", "action_mask"], ["t", ("a", "b")], "action", "move"),
    ),
    "ExcludeTransform": lambda: envs.ExcludeTransform("pixels"),
    "SelectTransform": lambda: envs.SelectTransform("observation", "action_mask"),
    "SqueezeTransform": lambda: Compose(
        envs.UnsqueezeTransform(-1, in_keys=OBS), envs.SqueezeTransform(-1, in_keys=OBS)
    ),
    "PermuteTransform": lambda: envs.PermuteTransform((-1, -3, -2), ["pixels"]),
    "DTypeCastTransform": lambda: envs.DTypeCastTransform(torch.uint8, torch.float32),
    "CenterCrop": lambda: Compose(envs.ToTensorImage(), envs.CenterCrop(3, 4)),
    "TensorDictPrimer": lambda: envs.TensorDictPrimer(note=Unbounded((5,)), default_value=2.0),
    "ActionMask": envs.ActionMask,
    "FrameSkipTransform": lambda: Compose(
        envs.RewardSum(), envs.FrameSkipTransform(3), envs.CatFrames(2, -1)
    ),
    "NoopResetEnv": lambda: Compose(StepCounter(), envs.NoopResetEnv(4)),
    "ToTensorImage": envs.ToTensorImage,
    "GrayScale": lambda: Compose(envs.ToTensorImage(), envs.GrayScale()),
    "Resize": lambda: Compose(envs.ToTensorImage(), envs.Resize(4, 5, "bicubic")),
}
EACH = pytest.mark.parametrize("name", TRANSFORMS)
PLACES = {
    "alone": lambda make: TransformedEnv(rich(), make()),
    "inside": lambda make: SerialEnv(2, lambda: TransformedEnv(rich(), make())),
    "outside": lambda make: TransformedEnv(SerialEnv(3, rich), make()),
}


def test_every_public_transform_is_covered():
    names = set(envs.transforms.__all__) - {"Transform", "Compose", "TransformedEnv"}
    stored = {"DoneTransform", "Reward2GoTransform", "RandomCropTensorDict", "BurnInTransform"}
    assert names - stored - {"EndOfLifeTransform"} == TRANSFORMS.keys()  # those have their own


@EACH
@pytest.mark.parametrize("place", PLACES)
def test_specs_stay_true_and_both_paths_agree(name, place, monkeypatch):
    monkeypatch.setattr("canter.envs._check._STEPS", 15)

    def make():
        return seeded(PLACES[place](TRANSFORMS[name]))

    check_env_specs(make())
    for mode in ({"break_when_any_done": False}, {"break_when_all_done": True}):
        assert_same(make().rollout(12, **mode), general(make(), 12, **mode))


@EACH
def test_state_saves_and_loads_in_mid_episode(name, tmp_path):
    env, twin = (seeded(PLACES["outside"](TRANSFORMS[name]), seed) for seed in (0, 1))
    root = env.maybe_reset(env.step_mdp(env.rollout(7, break_when_any_done=False)[:, -1]))
    save_tree(env.state_dict(), tmp_path / "env", "test")
    twin.load_state_dict(load_tree(tmp_path / "env", "test"))
    later = []
    for own in (env, twin):
        torch.manual_seed(2)
        later.append(own.rollout(9, auto_reset=False, tensordict=root, break_when_any_done=False))
    assert_same(*later)


@pytest.mark.parametrize(
    ("transform", "key", "expected"),
    [
        (envs.RewardScaling(1, 2, standard_normal=True), "reward", [0] * 4),
        (envs.ObservationNorm(1, 2), "observation", [3, 5, 203, 205]),
        (envs.ObservationNorm(1, 2, standard_normal=True), "observation", [0, 0.5, 50, 50.5]),
        (envs.ClipTransform(OBS, high=50), "observation", [1, 2, 50, 50]),
        (envs.RewardSum(), "episode_reward", [1, 2, 1, 2]),
        (StepCounter(), "step_count", [1, 2, 1, 2]),
        (envs.CatFrames(2, -1, OBS), "observation", [0, 1, 1, 2, 100, 101, 101, 102]),
        (envs.FrameSkipTransform(3), "reward", [2] * 4),
    ],
)
def test_known_values(transform, key, expected):
    data = TransformedEnv(counting(2), transform).rollout(4, break_when_any_done=False)
    assert data["next", key].flatten().tolist() == expected


def test_image_transforms_on_known_pixels():
    pixels = torch.zeros(2, 4, 3, dtype=torch.uint8)
    pixels[:, :2, 0] = pixels[:, 2:, 1] = 255  # red on the left, green on the right
    chain = Compose(envs.ToTensorImage(), envs.GrayScale(), envs.Resize(1, 2, "area"))
    out = chain(TensorDict(pixels=pixels))["pixels"]
    torch.testing.assert_close(out, torch.tensor([[[0.2989, 0.587]]]))


def test_inverse_transforms_reach_the_simulator():
    class Echo(gymnasium.Wrapper):
        def step(self, action):
            return action, 0.0, False, False, {}

    scale = envs.ObservationNorm(0, 0.001, in_keys_inv=["action"], out_keys_inv=["force"])
    env = TransformedEnv(GymWrapper(Echo(counting().unwrapped)), scale)
    assert env.action_spec["force"].high.item() == pytest.approx(1)
    data = env.rollout(1, lambda td: td.set("force", torch.tensor([0.5])))
    assert data["next", "observation"].item() == pytest.approx(500)
    assert "action" not in data


def test_random_actions_obey_the_mask():
    env = TransformedEnv(SerialEnv(3, rich), envs.ActionMask())
    data = env.rollout(30, break_when_any_done=False)
    assert torch.equal(data["action"], data["action_mask"].argmax(-1))
    root = env.reset()
    assert torch.equal(env.full_action_spec.rand()["action"], root["action_mask"].argmax(-1))


def test_a_time_limit_reaches_nested_flags():
    data = TransformedEnv(SerialEnv(2, lambda: Squad(9)), StepCounter(2)).rollout(9)["next"]
    assert data.shape == (2, 2)
    assert data["agents", "truncated"][:, -1].all()
    assert not data["agents", "terminated"].any()


def test_saved_statistics_normalise_alike_and_eval_freezes_them(tmp_path):
    def emitting(*values):
        queue = iter(values)
        env = gymnasium.wrappers.TransformObservation(
            counting(999).unwrapped, lambda _: np.float32([next(queue)]), None
        )
        return TransformedEnv(GymWrapper(env), envs.VecNorm(OBS, decay=1))

    trained = emitting(8, 12)  # mean 10, variance 4
    trained.rollout(1)
    save_tree(trained.transform.state_dict(), tmp_path / "norm", "test")
    elsewhere = emitting(*[14] * 101).eval()
    elsewhere.transform.load_state_dict(load_tree(tmp_path / "norm", "test"))
    assert elsewhere.rollout(100)["next", "observation"].flatten().tolist() == [2] * 100
    alone = envs.VecNorm(OBS)
    alone.load_state_dict(load_tree(tmp_path / "norm", "test"))
    assert alone(TensorDict(observation=torch.tensor([14.0])))["observation"].item() == 2


def test_init_stats_standardises_and_loads_into_a_fresh_transform():
    def make():
        return seeded(
            TransformedEnv(SerialEnv(2, lambda: GymEnv("Pendulum-v1")), envs.ObservationNorm())
        )

    env, fresh = make(), make()
    with pytest.raises(UsageError, match="init_stats"):
        fresh.reset()
    with pytest.raises(UsageError, match="must include time"):
        env.transform.init_stats(10)
    seeded(env).transform.init_stats(400, reduce_dim=(0, 1))
    fresh.transform.load_state_dict(env.transform.state_dict())
    std, mean = torch.std_mean(seeded(fresh).rollout(200)["observation"], (0, 1))
    torch.testing.assert_close((mean, std), (torch.zeros(3), torch.ones(3)), atol=1e-4, rtol=0)


class Square(Transform):
    def _apply_transform(self, value):
        return value.square().sum(-1, keepdim=True)

    def transform_observation_spec(self, spec):
        return spec.set("size", Unbounded((*spec.shape, 1)))


@pytest.mark.parametrize("inside", [False, True])
def test_a_users_transform(inside):
    def wrap(env):
        return TransformedEnv(env, Compose(Square([("body", "x")], ["size"]), StepCounter(4)))

    env = SerialEnv(2, lambda: wrap(Drift())) if inside else wrap(SerialEnv(2, Drift))
    data = env.rollout(10, break_when_any_done=False)
    for part in (data, data["next"]):
        torch.testing.assert_close(part["size"], part["body", "x"].square().sum(-1, keepdim=True))


def test_a_users_transform_that_breaks_the_specs_is_named():
    env = TransformedEnv(GymEnv("CartPole-v1"), lambda td: td.set("observation", torch.zeros(1)))
    with pytest.raises(
        SpecError, match=r'the transform .* returned "observation" with shape \[1\]'
    ):
        env.reset()


def test_a_users_env_in_a_batch_gets_its_own_raw_state_back():
    plain = seeded(SerialEnv(2, Drift)).rollout(5)
    scaled = TransformedEnv(SerialEnv(2, Drift), envs.ObservationNorm(0, 10, [("body", "x")]))
    torch.testing.assert_close(seeded(scaled).rollout(5)["body", "x"], 10 * plain["body", "x"])


def test_transforms_can_be_added_later_and_a_bad_one_changes_nothing():
    env = TransformedEnv(counting(), envs.RewardSum())
    env.insert_transform(0, envs.RewardScaling(0, 3)).transform.append(StepCounter(2))
    with pytest.raises(UsageError, match=r'"obsrvation".*nearest is "observation"'):
        env.append_transform(envs.VecNorm(["obsrvation"]))
    with pytest.raises(UsageError, match="reads back"):
        env.append_transform(envs.ExcludeTransform("step_count"))
    with pytest.raises(UsageError, match="one env, once"):
        TransformedEnv(counting(), env.transform[0])
    for own in (env, TransformedEnv(counting(), env.transform.clone())):
        assert own.rollout(9)["next", "episode_reward"].flatten().tolist() == [3, 6]


def test_assigning_transform_replaces_the_transforms_unless_the_new_ones_do_not_fit():
    env = TransformedEnv(counting(99), first := StepCounter(5))
    env.transform = Compose(StepCounter(3), envs.RewardSum())
    with pytest.raises(UsageError, match="RewardSum cannot sum"):
        env.transform = envs.RewardSum(["nothing"])
    assert env.rollout(9)["next", "episode_reward"].flatten().tolist() == [1, 2, 3]
    assert len(TransformedEnv(counting(99), first).rollout(9)) == 5


@pytest.mark.parametrize(
    ("values", "dtype", "low", "high", "expected"),
    [
        ([0, 100, 255], torch.uint8, -1, 300, [0, 100, 255]),
        ([0, 2, 9], torch.int32, 0.5, 3.5, [1, 2, 3]),
        ([-1, 2**24 + 1], torch.int64, 0.0, torch.inf, [0, 2**24 + 1]),
    ],
)
def test_clipping_integers_neither_wraps_nor_rounds(values, dtype, low, high, expected):
    clip = envs.ClipTransform(["x"], low=low, high=high)
    out = clip(TensorDict(x=torch.tensor(values, dtype=dtype)))["x"]
    assert (out.tolist(), out.dtype) == (expected, dtype)


def test_joining_stored_data_needs_keys():
    with pytest.raises(UsageError, match="needs in_keys"):
        envs.CatTensors()(TensorDict(a=torch.zeros(1)))


class Shift(Transform):
    def _call(self, td):
        td["reward"] = td["reward"] * 2
        td["done"] |= td["observation"] > 1
        return td.set("observation", td["observation"] + 100)


def test_call_alone_applies_to_resets_too():
    env = counting().append_transform(Shift())
    assert set(first := env.reset().keys()) == set(counting().reset().keys()), first
    data = counting().append_transform(Shift()).rollout(5)
    assert data["observation"].flatten().tolist() == [100, 101]
    assert data["next", "reward"].flatten().tolist() == [2, 2]
    assert not data["done"].any()


@pytest.mark.parametrize("in_place", [False, True])
def test_step_alone_may_change_a_reward_but_no_observation(in_place):
    class Add(Transform):
        def _step(self, td, out):
            value = out[self.key]
            return out.set(self.key, value.add_(100) if in_place else value + 100)

    Add.key = "reward"
    assert counting().append_transform(Add()).rollout(1)["next", "reward"] == 101
    Add.key = "observation"
    with pytest.raises(UsageError, match=r'Add._step rewrites "observation".*define its _reset'):
        counting().append_transform(Add()).rollout(1)
