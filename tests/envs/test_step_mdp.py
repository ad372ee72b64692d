import itertools

import pytest
import torch
from tensordict import TensorDict

from canter.envs import step_mdp


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=4)))
@pytest.mark.parametrize("group", [(), ("team", "inner")])
def test_every_flag_against_a_plain_dict(group, flags):
    keep_other, exclude_reward, exclude_done, exclude_action = flags
    root = dict.fromkeys(["observation", "action", "done", "other"], 0)
    following = dict.fromkeys(["observation", "reward", "done", "new"], 1)
    td = TensorDict(batch_size=[2], names=["time"])
    for prefix, entries in (((), root), (("next",), following)):
        for name, value in entries.items():
            td[(*prefix, *group, name)] = torch.full((2,), value)
    before = set(td.keys(True))

    expected = (root if keep_other else {"action": 0}) | following
    for name, dropped in zip(["reward", "done", "action"], flags[1:], strict=True):
        expected = {key: value for key, value in expected.items() if not (dropped and key == name)}
    keys = {f"{name}_keys": (*group, name) for name in ("reward", "done", "action")}
    out = step_mdp(td, None, keep_other, exclude_reward, exclude_done, exclude_action, **keys)

    assert list(out.keys()) == ["team"] if group else "next" not in out
    assert {k: int(v[0]) for k, v in (out[group] if group else out).items()} == expected
    assert out.names == ["time"]
    out[(*group, "added")] = torch.zeros(2)
    assert set(td.keys(True)) == before


def test_groups_keep_their_shapes_and_emptied_ones_go():
    agents = TensorDict(x=torch.ones(3), batch_size=[3])
    td = TensorDict({"move": {"action": torch.zeros(1)}, "next": {"agents": agents, "say": "hi"}})
    target = TensorDict(kept=torch.zeros(1))
    out = step_mdp(td, target, action_keys=[("move", "action")])
    assert out is target
    assert set(out.keys()) == {"agents", "say", "kept"}
    assert (out["agents"].shape, out["say"]) == ((3,), "hi")


def test_it_needs_a_step():
    with pytest.raises(KeyError, match='"next"'):
        step_mdp(TensorDict(x=torch.zeros(1)))
