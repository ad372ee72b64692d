import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch import nn

from canter.data import Bounded, Categorical, Composite, OneHot
from canter.modules import QValueActor, QValueModule, TanhModule

VALUES = torch.tensor([[1.0, 100, 3], [5, 4, 6]])


@pytest.mark.parametrize(
    ("spec", "action"),
    [
        (Categorical(3), [2, 0]),
        (Categorical(3, (2,)), [2, 0]),
        (Categorical(3, (1,)), [[2], [0]]),
        (Composite(action=OneHot(3)), [[0, 0, 1], [1, 0, 0]]),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int8])
def test_the_best_legal_action_is_chosen(spec, action, dtype):
    legal = torch.tensor([[1, 0, 1], [1, 1, 0]], dtype=dtype)
    actor = QValueActor(nn.Identity(), spec=spec, action_mask_key=("info", "legal"))
    out = actor(TensorDict(observation=VALUES, info={"legal": legal}, batch_size=[2]))
    assert out["action"].tolist() == action
    assert out["chosen_action_value"].tolist() == [[3], [5]]
    assert torch.equal(out["action_value"], VALUES.where(legal.bool(), torch.finfo().min))


def test_one_batched_env_keeps_its_shape_and_no_legal_action_gives_no_nan():
    greedy = QValueModule(spec=Categorical(3, (1,)), action_mask_key="legal")
    out = greedy(TensorDict(action_value=VALUES[:1], legal=torch.zeros(1, 3), batch_size=[1]))
    assert (out["action"].tolist(), out["chosen_action_value"].tolist()) == ([1], [[100]])


def test_mistakes():
    for mask in (torch.ones(2, 1, 3), torch.ones(4, 3)):
        with pytest.raises(ValueError, match="a mask of shape"):
            QValueModule("one_hot", action_mask_key="m")(TensorDict(action_value=VALUES, m=mask))
    with pytest.raises(FloatingPointError, match="NaN"):
        QValueModule("one_hot")(TensorDict(action_value=torch.tensor([0, torch.nan])))
    with pytest.raises(ValueError, match="there are 2 actions, but 3 values"):
        QValueModule(spec=OneHot(2))(TensorDict(action_value=VALUES))
    for options in ({}, {"action_space": "one_hot", "spec": Categorical(2)}):
        with pytest.raises(ValueError, match="action_space or a spec"):
            QValueModule(**options)
    with pytest.raises(ValueError, match="Categorical or OneHot"):
        QValueModule(spec=Bounded(0, 1, (2,)))
    with pytest.raises(KeyError, match="action_value"):
        QValueActor(TensorDictModule(nn.Identity(), ["x"], ["y"]), action_space="one_hot")


def test_tanh_module_maps_each_entry_into_its_bounds():
    spec = Composite(a=Bounded(torch.tensor([0.0, -3]), 4), b=Bounded(-1, 0, (1,)))
    x, y = torch.tensor([1.0, -99]), torch.tensor([99.0])
    out = TanhModule(["x", "y"], ["a", "b"], spec=spec)(TensorDict(x=x, y=y))
    assert [*out["a"].tolist(), out["b"].item()] == pytest.approx([3.523188, -3, 0])
    assert 0.99 < TanhModule("y", clamp=True)(TensorDict(y=y))["y"] < 1
    with pytest.raises(ValueError, match="must be finite"):
        TanhModule("x", high=torch.inf)
    with pytest.raises(ValueError, match="do not fit"):
        TanhModule("y", spec=spec["a"])(TensorDict(y=y))
