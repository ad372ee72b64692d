"""Stepping and resetting only some envs of a batch."""

import pytest
import torch
from tensordict import TensorDict
from toys import Squad, counting

from canter import envs
from canter._errors import SpecError
from canter.envs import Compose, ParallelEnv, SerialEnv, TransformedEnv

KINDS = [SerialEnv, pytest.param(ParallelEnv, marks=pytest.mark.processes)]


def tracked(env):
    frames = envs.CatFrames(2, -1, ["observation"], ["frames"])
    norm = envs.VecNorm(["observation"], ["normal"], decay=1)
    return TransformedEnv(env, Compose(envs.StepCounter(), envs.RewardSum(), frames, norm))


@pytest.fixture(scope="module", params=KINDS)
def batch(request):
    with request.param(3, lambda: tracked(counting(99))) as env:
        yield env


def counts(env):
    return torch.tensor([env.steps, env.resets])


MASKS = pytest.mark.parametrize("rows", [[1, 0, 1], [0, 1, 0], [0, 0, 0], [1, 1, 1]])
SHAPES = pytest.mark.parametrize("shape", [(3,), (3, 1)])


@MASKS
@SHAPES
def test_only_the_chosen_envs_are_stepped(batch, rows, shape):
    root = batch.step_mdp(batch.rand_step(batch.reset()))
    before, mask = counts(batch), torch.tensor(rows).bool()
    out = batch.rand_step(root.copy().set("_step", mask.reshape(shape)))["next"]
    assert (counts(batch) - before).tolist() == [rows, [0, 0, 0]]
    assert out["reward"].flatten().tolist() == rows
    assert (out.exclude("reward")[~mask] == root[~mask]).all()
    later = batch.rand_step(out.exclude("reward"))["next"]
    assert later["step_count"].flatten().tolist() == [2 + row for row in rows]
    assert torch.equal(later["frames"], torch.cat([out["observation"], later["observation"]], 1))


@MASKS
@SHAPES
@pytest.mark.parametrize("bare", [False, True])
def test_only_the_chosen_envs_are_reset(batch, rows, shape, bare):
    root = batch.step_mdp(batch.rand_step(batch.reset()))
    before, mask = counts(batch), torch.tensor(rows).bool()
    given = TensorDict(batch_size=[3]) if bare else root.copy()
    out = batch.reset(given.set("_reset", mask.reshape(shape)))
    assert (counts(batch) - before).tolist() == [[0, 0, 0], rows]
    assert (out[~mask] == root[~mask]).all()
    assert (out["step_count"].flatten() == 0).tolist() == mask.tolist()


@MASKS
def test_transforms_over_a_batch_leave_the_other_rows_alone(rows):
    env, mask = tracked(SerialEnv(3, lambda: counting(99))), torch.tensor(rows).bool()
    root = env.step_mdp(env.rand_step(env.reset()))
    stack, moments = env.transform[2].stack_0.clone(), env.transform[3].moments[0]
    root = env.step_mdp(env.rand_step(root.set("_step", mask))).exclude("_step")
    root = env.reset(root.set("_reset", mask))
    assert moments.count == 6 + 2 * sum(rows)
    assert torch.equal(env.transform[2].stack_0[~mask], stack[~mask])
    assert root["episode_reward"].flatten().tolist() == [1 - row for row in rows]


@pytest.mark.parametrize("kind", KINDS)
def test_with_nested_done_keys(kind):
    with kind(3, Squad, create_env_kwargs=[{"length": n} for n in (1, 4, 2)]) as env:
        data = env.rollout(9, break_when_all_done=True)
        assert data["collector", "mask"].sum(1).tolist() == env.steps == [1, 4, 2]
        nested = torch.tensor([False, True, False]).reshape(3, 1, 1).expand(3, 3, 1)
        out = env.reset(env.step_mdp(data[:, -1]).set(("agents", "_reset"), nested))
        assert env.resets == [1, 2, 1]
        assert out["agents", "done"].any((1, 2)).tolist() == [True, False, True]


@pytest.mark.parametrize("name", ["_step", "_reset"])
def test_a_mask_must_be_boolean(batch, name):
    root = batch.reset().set(name, torch.tensor([0, 2, 1]))
    with pytest.raises(SpecError, match="boolean"):
        (batch.rand_step if name == "_step" else batch.reset)(root)
