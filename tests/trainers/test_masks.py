"""Action masks in each of their forms, from the env to the exported policy."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter._errors import SpecError, UsageError
from canter.data import Binary, MultiCategorical
from canter.envs import ActionMask, GymWrapper
from canter.trainers import (
    A2CTrainer,
    DQNTrainer,
    PPOTrainer,
    SACTrainer,
    export_policy,
    load_policy,
)

PAIR = spaces.MultiDiscrete([2, 3])
NAMED = spaces.Dict(fire=spaces.Discrete(2), move=spaces.Discrete(3))
PLAIN = spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)])
MIXED = spaces.Dict(aim=spaces.Box(-1, 1, (1,)), both=PAIR)
LONE = spaces.Dict(move=spaces.Discrete(3))
BITS = spaces.MultiBinary(2)


def hot(index, n):
    return np.eye(n, dtype=np.int8)[index]


def both(a, b):
    return hot(a, 2), hot(b, 3)


def joined(a, b):
    return np.concatenate(both(a, b))


# The space, a mask that leaves only the choices a of 2 and b of 3, and a test of an action.
FORMS = {
    "flat": (PAIR, joined, lambda x, a, b: [*x] == [a, b]),
    "tuple": (PAIR, both, lambda x, a, b: [*x] == [a, b]),
    "table": (
        spaces.MultiDiscrete([3, 3], start=[1, -1]),
        lambda a, b: hot([a, b], 3),
        lambda x, a, b: [*x] == [a + 1, b - 1],
    ),
    "dict": (
        NAMED,
        lambda a, b: {"move": hot(b, 3), "fire": hot(a, 2)},
        lambda x, a, b: x == {"fire": a, "move": b},
    ),
    "flat dict": (NAMED, joined, lambda x, a, b: x == {"fire": a, "move": b}),
    "tuples": (PLAIN, both, lambda x, a, b: x == (a, b)),
    "flat tuple": (PLAIN, joined, lambda x, a, b: x == (a, b)),
    "mixed": (MIXED, lambda a, b: {"both": both(a, b)}, lambda x, a, b: [*x["both"]] == [a, b]),
    "lone": (LONE, lambda a, b: {"move": hot(b, 3)}, lambda x, a, b: x == {"move": b}),
    "gymnasium": (
        BITS,
        lambda a, b: np.array([a, b], np.int8),
        lambda x, a, b: x[0] == a and b in (2, x[1]),
    ),
    "switches": (
        BITS,
        lambda a, b: np.array([a, b], bool),
        lambda x, a, b: x[0] <= a and x[1] <= b,
    ),
    "pairs": (
        BITS,
        lambda a, b: hot([a, b % 2], 2).ravel(),
        lambda x, a, b: [*x] == [a, b % 2],
    ),
}


def space_of(mask):
    if isinstance(mask, dict):
        return spaces.Dict({name: space_of(part) for name, part in mask.items()})
    if isinstance(mask, tuple):
        return spaces.Tuple(map(space_of, mask))
    return spaces.Box(0, 1 if mask.dtype == bool else 2, mask.shape, mask.dtype)


class Strict(gymnasium.Env):
    """Raises on an illegal action. Only the mask tells which are legal."""

    def __init__(self, action_space, mask, is_legal, in_info=True, spread=False):
        self.action_space, self.mask, self.is_legal = action_space, mask, is_legal
        self.in_info, self.spread = in_info, spread
        self.observation_space = spaces.Box(0, 9, (1,))
        if not in_info:
            self.observation_space = space_of(self.masks(0, 0))
            self.observation_space["x"] = spaces.Box(0, 9, (1,))

    def masks(self, a, b):
        mask = self.mask(a, b)
        return {f"{k}_mask": x for k, x in mask.items()} if self.spread else {"action_mask": mask}

    def shown(self):
        self.choices = int(self.np_random.integers(2)), int(self.np_random.integers(3))
        x, masks = np.full(1, self.time, np.float32), self.masks(*self.choices)
        return (x, masks) if self.in_info else ({"x": x, **masks}, {})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.shown()

    def step(self, action):
        assert self.is_legal(action, *self.choices), (action, self.choices)
        self.time += 1
        observation, info = self.shown()
        return observation, 1.0, self.time == 5, False, info


def train(recipe, make, out, **settings):
    sizes = {"total_frames": 64, "frames_per_batch": 32, "num_envs": 2, "hidden": (4,)}
    with recipe(make, out=out, progress=False, **sizes | settings) as trainer:
        trainer.train()
        assert trainer.evaluate(2).mean_return == 5
    policy, env = load_policy(out, env=make), make()
    observation, info = env.reset(seed=0)
    for _ in range(5):
        observation, *_, info = env.step(policy.act(observation, info))
    return policy


@pytest.mark.parametrize("in_info", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_mask_is_obeyed(form, in_info, tmp_path):
    train(A2CTrainer, lambda: Strict(*FORMS[form], in_info), tmp_path / "run")


@pytest.mark.parametrize("in_info", [True, False])
def test_masks_that_are_named_after_their_actions(in_info, tmp_path):
    train(A2CTrainer, lambda: Strict(*FORMS["dict"], in_info, spread=True), tmp_path / "run")


@pytest.mark.parametrize("recipe", [DQNTrainer, SACTrainer])
def test_off_policy_recipes_and_their_warm_up_obey_a_dicts_mask(recipe, tmp_path):
    train(recipe, lambda: Strict(*FORMS["lone"]), tmp_path / "run", warmup_frames=32)


@pytest.mark.parametrize(("form", "suffix"), [("tuple", "onnx"), ("gymnasium", "pt2")])
def test_captured_and_exported_policies_obey(form, suffix, tmp_path):
    def make():
        return Strict(*FORMS[form])

    policy = train(PPOTrainer, make, tmp_path / "run", compile=True)
    envs = gymnasium.vector.SyncVectorEnv([make] * 3)
    envs.step(policy.act(*envs.reset(seed=0)))
    file = tmp_path / f"policy.{suffix}"
    export_policy(tmp_path / "run", file, env=make)
    choices, inputs = [(0, 0), (1, 1), (0, 1), (1, 0)], {"observation": np.zeros((4, 1), "float32")}
    masks = [FORMS[form][1](*own) for own in choices]
    if suffix == "onnx":
        import onnxruntime

        inputs |= {f"action_mask_{i}": np.stack([mask[i] for mask in masks]) for i in range(2)}
        (action,) = onnxruntime.InferenceSession(file).run(None, inputs)
    else:
        inputs["action_mask"] = np.stack(masks)
        tensors = {name: torch.from_numpy(x) for name, x in inputs.items()}
        action = torch.export.load(file).module()(**tensors)["action"]
    assert action.tolist() == [list(own) for own in choices]


def test_a_vector_envs_tuples_are_obeyed():
    def make():
        return gymnasium.vector.SyncVectorEnv([lambda: Strict(*FORMS["tuple"])] * 2)

    with A2CTrainer(make, total_frames=64, progress=False) as trainer:
        assert trainer.train()["return"] == 5


@pytest.mark.parametrize("categorical", [True, False])
@pytest.mark.parametrize("form", ["tuple", "flat dict", "gymnasium"])
def test_random_actions_obey(form, categorical):
    env = GymWrapper(Strict(*FORMS[form]), categorical, info_keys=["action_mask"])
    env = env.append_transform(ActionMask())
    assert len(env.rollout(20, break_when_any_done=False)) == 20
    for _ in range(10):
        env.step(env.reset().update(env.full_action_spec.rand()))


def test_a_free_switch_takes_both_values_and_a_spec_projects_into_its_mask():
    bits = Binary(2)
    bits.update_mask(torch.tensor([0, 1, 1, 1]))
    assert {tuple(x) for x in bits.rand((64,)).tolist()} == {(1, 0), (1, 1)}
    pair = MultiCategorical([2, 3])
    pair.update_mask(torch.tensor([0, 0, 1, 1, 0]))  # a choice with nothing legal has all options
    assert pair.rand((64,)).amax(0).tolist() == [1, 1]
    assert pair.expand(1, 2).project(torch.tensor([[1, 2]])).tolist() == [[1, 1]]


@pytest.mark.parametrize("in_info", [True, False])
@pytest.mark.parametrize(
    ("space", "mask"),
    [
        (PAIR, np.ones(6, bool)),
        (PAIR, np.ones((2, 3), bool)),
        (PAIR, (np.ones(3, bool), np.ones(2, bool))),
        (NAMED, np.ones(3, bool)),
        (NAMED, {"jump": np.ones(3, bool)}),
        (BITS, np.ones(3, bool)),
        (spaces.Discrete(3), np.ones(4, bool)),
        (spaces.Box(-1, 1, (2,)), np.ones(2, bool)),
    ],
)
def test_a_mask_that_fits_no_action_is_refused(space, mask, in_info):
    with pytest.raises(UsageError, match="fits no action"):
        PPOTrainer(lambda: Strict(space, lambda a, b: mask, lambda *_: True, in_info))


def test_a_part_of_a_mask_may_be_none_but_not_at_first_only():
    class Late(Strict):
        def masks(self, a, b):
            return {"action_mask": (hot(a, 2), hot(b, 3) if self.time > 2 else None)}

    env = GymWrapper(Late(PLAIN, None, lambda x, a, b: x[0] == a), True, info_keys=["action_mask"])
    env = env.append_transform(ActionMask())
    assert len(env.rollout(2)) == 2
    with pytest.raises(SpecError, match="lacked at first"):
        env.rollout(5)
