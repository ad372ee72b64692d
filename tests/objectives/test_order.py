"""Rows that do not follow each other, and the discount of n-step data, eagerly and captured."""

import pytest
import torch
from objectives.zoo import OFF_POLICY, ON_POLICY, batch_for, call, make, terms
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torch.testing import assert_close

import canter.data as cd
from canter._errors import UsageError
from canter.collectors import Collector
from canter.envs import GymEnv, InitTracker, SerialEnv
from canter.modules import (
    Actor,
    GRUModule,
    LSTMModule,
    NormalParamExtractor,
    ProbabilisticActor,
    TanhNormal,
    ValueOperator,
    set_recurrent_mode,
)
from canter.objectives import ClipPPOLoss, SoftUpdate, ValueEstimators
from canter.objectives.value import GAE, TD1Estimator, TDLambdaEstimator, VTrace
from canter.trainers import Learner

SHUFFLED = "not the step after the row before"


def pendulums(count=3):
    env = SerialEnv(count, lambda: GymEnv("Pendulum-v1"))
    env.set_seed(0)
    return env


def networks():
    layers = nn.Sequential(nn.Linear(3, 2), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(layers, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
    return actor, ValueOperator(nn.Linear(3, 1))


def learner_of(loss, compile):
    if hasattr(loss, "target_value_network"):
        SoftUpdate(loss, tau=0.1)
    return Learner(loss, torch.optim.Adam(loss.parameters(), lr=0), compile=compile)


def stored(rows, **options):
    buffer = cd.TensorDictReplayBuffer(
        storage=cd.LazyTensorStorage(1000, ndim=rows.ndim), **options
    )
    buffer.extend(rows)
    return buffer


@pytest.mark.parametrize("kind", [GAE, TD1Estimator, TDLambdaEstimator, VTrace])
def test_flattened_and_joined_rollouts_have_the_values_of_separate_ones(kind):
    (actor, critic), env = networks(), pendulums()
    options = {TD1Estimator: {}, VTrace: {"actor_network": actor}}.get(kind, {"lmbda": 0.9})
    estimator = kind(gamma=0.9, value_network=critic, **options)
    with torch.no_grad():
        first, second = env.rollout(20, actor), env.rollout(7, actor)
    one, two = (estimator(rollout.copy())["advantage"] for rollout in (first, second))
    assert_close(estimator(first.reshape(-1))["advantage"], one.flatten(0, 1))
    assert_close(estimator(torch.cat([first, second], 1))["advantage"], torch.cat([one, two], 1))
    assert_close(
        estimator(torch.cat([first, second], 1).transpose(0, 1))["advantage"][20:],
        two.transpose(0, 1),
    )
    for rows in first.reshape(-1)[torch.randperm(60)], first.transpose(0, 1).reshape(-1):
        with pytest.raises(UsageError, match=SHUFFLED):
            estimator(rows)


@pytest.mark.parametrize("key", ["observation", "position", ("agents", "observation")])
def test_a_seam_is_found_under_any_key_and_whatever_networks_wrote(key):
    rollout = pendulums().rollout(5)
    rollout["state_value"], rollout["next", "state_value"] = torch.randn(2, 3, 5, 1)
    rollout["recurrent_state"], rollout["next", "recurrent_state"] = torch.randn(2, 3, 5, 2)
    for side in rollout, rollout["next"]:
        side[key] = torch.cat([side.pop("observation"), torch.full((3, 5, 1), torch.nan)], -1)
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=None)
    assert_close(gae(rollout.reshape(-1))["advantage"], gae(rollout)["advantage"].flatten(0, 1))


def test_a_sum_runs_through_rollouts_that_continue_and_stops_between_equal_ids():
    gae = GAE(gamma=0.9, lmbda=0.9, value_network=networks()[1])
    with Collector(pendulums(1), frames_per_batch=12) as collector:
        batch = collector.next()[0]
    head, tail = gae(batch[:6])["advantage"], gae(batch[6:])["advantage"]
    assert_close(gae(torch.cat([batch[6:], batch[:6]]))["advantage"], torch.cat([tail, head]))
    assert not torch.allclose(gae(batch)["advantage"][:6], head)


@pytest.mark.parametrize("compile", [False, True])
def test_an_update_finds_seams_and_refuses_shuffled_rows(compile):
    actor, critic = networks()
    loss = ClipPPOLoss(actor, critic)
    with torch.no_grad():
        rollout = pendulums().rollout(20, actor)
    learner, flat = learner_of(loss, compile), rollout.reshape(-1)
    assert_close(learner.update(flat.copy())["loss_critic"], loss(rollout)["loss_critic"].detach())
    with pytest.raises(UsageError, match=SHUFFLED):
        learner.update(flat[torch.randperm(60)])
    assert learner.captured == compile


@pytest.mark.parametrize("name", ON_POLICY)
def test_on_policy_losses_refuse_samples_without_advantages(name):
    loss = make(name)
    made_up = batch_for(name, (40,)).exclude("advantage", "value_target")
    made_up["next", "observation"] = made_up["observation"].roll(-1, 0)
    made_up["next", "done"][:] = made_up["next", "terminated"][:] = False
    loss(made_up.copy())
    named = made_up.copy().refine_names("time")
    for rows in made_up[::2], named[torch.randperm(40)], stored(named).sample(8):
        with pytest.raises(UsageError, match=SHUFFLED):
            loss(rows)


def test_lambda_returns_of_an_off_policy_loss_refuse_a_uniform_sample():
    loss, rows = make("DQN").make_value_estimator(ValueEstimators.TDLambda), batch_for("DQN", (40,))
    with pytest.raises(UsageError, match=SHUFFLED):
        loss(stored(rows).sample(16))


def remembering(kind, tracked):
    module = kind(3, 4, in_key="observation", out_key="memory")
    policy = TensorDictSequential(module, Actor(nn.Linear(4, 1), ["memory"]))
    env = pendulums(2).append_transform(InitTracker()) if tracked else pendulums(2)
    with torch.no_grad():
        return module, env.rollout(30, policy)


@pytest.mark.parametrize("kind", [LSTMModule, GRUModule])
@pytest.mark.parametrize("tracked", [False, True])
def test_sampled_slices_are_taken_as_sequences(kind, tracked):
    module, rollout = remembering(kind, tracked)
    sample = stored(rollout, sampler=cd.SliceSampler(slice_len=4)).sample(64)
    blank = sample.clone()
    for key in module.in_keys[1:-2]:  # so only a pass through time gives the later steps
        blank[key][torch.arange(64) % 4 > 0] = 1
    with torch.no_grad():
        for rows in blank, blank.reshape(16, 4), blank.select(*module.in_keys):
            assert_close(module(rows.copy())["memory"].reshape(64, 4), sample["memory"])
        with set_recurrent_mode(False):
            assert_close(module(sample.copy())["memory"], sample["memory"])
        shuffled = sample[torch.randperm(64)]
        assert_close(module(shuffled.copy())["memory"], shuffled["memory"])


@pytest.mark.parametrize("has_state", [False, True])
def test_a_recurrent_critic_starts_again_where_rollouts_were_joined(has_state):
    module, rollout = remembering(GRUModule, tracked=False)
    if not has_state:
        rollout = rollout.exclude("recurrent_state", ("next", "recurrent_state"))
    critic = TensorDictSequential(module, ValueOperator(nn.Linear(4, 1), ["memory"]))
    gae, parts = GAE(gamma=0.9, lmbda=0.9, value_network=critic), [rollout[0, :9], rollout[1, 5:]]
    expected = torch.cat([gae(part.copy())["advantage"] for part in parts])
    assert_close(gae(torch.cat(parts))["advantage"], expected)
    if not has_state:
        with pytest.raises(UsageError, match="have no stored state"):
            module(rollout[0, torch.randperm(30)])


def test_a_captured_update_takes_slices_as_sequences():
    gru = GRUModule(3, 3, in_key="observation", out_key="features")
    loss, rows = make("DQN", encoder=gru), batch_for("DQN", (12,))
    rows["next", "observation"] = rows["observation"].roll(-1, 0)
    rows["next", "done"][:] = rows["next", "terminated"][:] = False
    sample = stored(rows, sampler=cd.SliceSampler(slice_len=3)).sample(6)
    with set_recurrent_mode(True):
        expected = sum(loss(part.copy())["loss"].detach() for part in sample.split(3)) / 2
    learner = learner_of(loss, compile=True)
    assert_close(learner.update(sample)["loss"], expected)
    assert learner.captured


def folded(name, gamma):
    rows = batch_for(name, (8,))
    rows["next", "observation"] = rows["observation"].roll(-1, 0)
    return cd.MultiStep(gamma, 3)(rows)


@pytest.mark.parametrize("name", OFF_POLICY)
def test_a_loss_takes_the_discount_of_n_step_data_unless_it_was_given_another(name):
    loss, batch = make(name), folded(name, 0.9)
    found = terms(call(loss, batch.copy()))
    expected = terms(call(loss.make_value_estimator(gamma=0.9), batch.exclude("gamma")))
    assert_close(found, expected)
    assert_close(terms(call(loss, batch.copy())), expected)
    with pytest.raises(UsageError, match="another gamma"):
        loss.make_value_estimator(gamma=0.99)(batch)


@pytest.mark.parametrize("how", ["assigned", "in place"])
def test_a_default_discount_that_is_changed_counts_as_set(how):
    loss = make("DQN")
    if how == "assigned":
        loss.value_estimator.gamma = 0.99
    else:
        loss.value_estimator.gamma.fill_(0.5)
    with pytest.raises(UsageError, match="another gamma"):
        loss(folded("DQN", 0.9))


def test_a_captured_update_takes_or_refuses_the_discount_of_each_batch():
    loss, batches = make("DQN"), {gamma: folded("DQN", gamma) for gamma in (0.9, 0.5)}
    learner = learner_of(loss, compile=True)
    found = {gamma: learner.update(batch.copy())["loss"] for gamma, batch in batches.items()}
    for gamma, batch in batches.items():
        assert_close(found[gamma], loss.make_value_estimator(gamma=gamma)(batch.copy())["loss"])
    learner.update(batches[0.5].copy())
    with pytest.raises(UsageError, match="another gamma"):
        learner.update(batches[0.9].copy())
    assert learner.captured
