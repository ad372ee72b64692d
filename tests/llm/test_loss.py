import math
import statistics

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from llm import tiny
from tensordict import TensorDict
from torch import nn

from canter._errors import UsageError
from canter._llm.loss import group_advantage
from canter.llm import ChatEnv, GRPOLoss
from canter.trainers import Learner

pytestmark = pytest.mark.llm


class Told(nn.Module):
    """A policy whose log-probabilities are in the batch."""

    def log_prob(self, batch):
        return batch["new"]


def replies(lengths, advantages, ratio=1.0):
    rows = torch.arange(len(lengths))
    return TensorDict(
        new=torch.tensor(ratio).log().reshape(-1, 1).expand(len(rows), 3).clone(),
        action_log_prob=torch.zeros(len(rows), 3),
        action_length=torch.tensor(lengths),
        prompt_length=rows,
        conversation=rows,
        advantage=torch.tensor(advantages),
        batch_size=len(rows),
    )


def echo(x: str):
    """Says it back.

    Args:
        x: anything
    """
    return x


def conversations(policy):
    """Of one to three turns: a reply of odd length calls a tool."""
    policy.tokenizer.chat_template = "{% if tools %}u{% endif %}" + tiny.TEMPLATE
    env = ChatEnv(
        ["0", "101"],
        policy,
        lambda reply: reply.count("1") + len(reply) / 3,
        num_prompts=2,
        group_size=4,
        tools=[echo],
        parse_tool_calls=lambda reply: (
            [{"name": "echo", "arguments": {"x": "11"}}] * (len(reply) % 2)
        ),
        max_turns=3,
    )
    batch = env.rollout(3, policy, break_when_all_done=True)
    assert len(batch["collector", "mask"].sum(1).unique()) > 1
    return batch


def slow_loss(policy, reference, batch, average):
    returns, terms = batch["next", "reward"].sum((1, 2)).tolist(), []
    for row, steps in enumerate(batch):
        group = returns[row // 4 * 4 :][:4]
        advantage = (returns[row] - statistics.mean(group)) / (statistics.stdev(group) + 1e-4)
        own = []
        for step in steps[steps["collector", "mask"]]:
            new = tiny.slow_log_prob(policy, step)
            ratio = (new - step["action_log_prob"][: len(new)]).exp()
            change = tiny.slow_log_prob(reference, step).detach() - new
            gain = torch.minimum(ratio * advantage, ratio.clamp(0.9, 1.3) * advantage)
            own.append(0.5 * (change.exp() - change - 1) - gain)
        terms.append(torch.cat(own))
    return torch.cat(terms).mean() if average == "token" else sum(t.mean() for t in terms) / 8


@pytest.mark.parametrize(("average", "lora"), [("token", None), ("sequence", 2)])
def test_several_turns_against_the_papers_formula(average, lora):
    torch.manual_seed(1)
    reference = tiny.talker(temperature=3)
    torch.manual_seed(1)
    policy = tiny.talker(lora=lora, temperature=3, max_new_tokens=12)
    loss = GRPOLoss(policy, clip_epsilon=(0.1, 0.3), kl_coeff=0.5, average=average)
    shared = {*loss.reference.parameters()} & {*policy.parameters()}
    assert shared == {p for p in policy.parameters() if not p.requires_grad}
    batch = conversations(policy)
    assert loss(batch)["kl"] == 0
    for p in policy.parameters():
        p.data += 0.15 * p.requires_grad * torch.randn_like(p)
    expected = slow_loss(policy, reference, batch, average)
    wanted = tiny.gradient(expected, policy)
    batch["action_log_prob"][~batch["collector", "mask"]] = math.nan
    for parts in ([batch], loss.micro_batches(batch, 3)):
        outs = [loss(part) for part in parts]
        total = sum(out["loss_objective"] + out["loss_kl"] for out in outs)
        torch.testing.assert_close(total, expected)
        assert (tiny.gradient(total, policy) - wanted).norm() < 1e-4 * wanted.norm()
        assert 0 < sum(out["clip_fraction"] for out in outs) < 1


@pytest.mark.parametrize(("average", "expected"), [("token", 1.75), ("sequence", 2.5)])
def test_case_27_any_split_gives_the_same_mean(average, expected):
    loss, batch = GRPOLoss(Told(), average=average), replies([1, 3], [-4.0, -1.0])
    assert loss(batch)["loss_objective"] == expected
    for size in (1, 2, 3):
        assert (
            sum(loss(part)["loss_objective"] for part in loss.micro_batches(batch, size))
            == expected
        )


def test_replies_without_advantage_are_skipped_but_still_counted():
    loss, batch = GRPOLoss(Told()), replies([1, 3], [-4.0, 0.0])
    (part,) = loss.micro_batches(batch, 8)
    assert len(part) == 1
    assert loss(part)["loss_objective"] == loss(batch)["loss_objective"] == 1


def test_clipping_is_asymmetric():
    loss = GRPOLoss(Told(), clip_epsilon=(0.2, 0.5), reduction="none")
    out = loss(replies([1] * 6, [1.0, 1, 1, -1, -1, -1], [2.0, 1.4, 0.5, 2, 0.9, 0.5]))
    assert out["loss_objective"].tolist() == pytest.approx([-1.5, -1.4, -0.5, 2, 0.9, 0.8])
    assert out["clip_fraction"] == pytest.approx(1 / 3)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.floats(-1e6, 1e6), st.integers(1, 9))
def test_equal_rewards_give_exactly_zero(value, count):
    reward, group = torch.tensor([0, *[value] * count, 2]), torch.tensor([0, *[1] * count, 0])
    found = group_advantage(reward, group, True)
    assert not found[1:-1].any()
    assert found[[0, -1]].tolist() == pytest.approx([-(0.5**0.5), 0.5**0.5], abs=1e-4)
    assert group_advantage(reward, group, False)[[0, -1]].tolist() == [-1, 1]


def test_it_serves_a_learner_and_refuses_parts_of_episodes_or_groups():
    policy = tiny.talker(max_new_tokens=12)
    batch, loss = conversations(policy), GRPOLoss(policy)
    before = loss(batch)["loss_objective"]
    Learner(loss, torch.optim.SGD(loss.parameters(), 0.01)).fit(batch, epochs=1, minibatch_size=24)
    assert loss(batch)["loss_objective"] < before
    with pytest.raises(UsageError, match="must end in it"):
        loss(batch[:, :1])
    with pytest.raises(UsageError, match="one conversation"):
        loss(batch[::4])
    loss.kl_coeff = 0.1
    with pytest.raises(UsageError, match="no reference"):
        loss(batch)


def test_one_huge_reward_does_not_wipe_out_its_groups_advantages():
    found = group_advantage(torch.tensor([0, 0, 0, -1e25]), torch.zeros(4, dtype=torch.int64), True)
    torch.testing.assert_close(found, torch.tensor([0.5, 0.5, 0.5, -1.5]))
