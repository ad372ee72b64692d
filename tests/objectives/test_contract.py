"""What holds for every loss."""

import copy

import pytest
import torch
from objectives.zoo import NAMES, OFF_POLICY, ON_POLICY, batch_for, call, gradients, make, terms
from tensordict import lazy_stack
from tensordict.nn import TensorDictModule
from torch import nn
from torch.testing import assert_close

from canter.objectives import SoftUpdate
from canter.trainers import Learner, Phase

pytestmark = pytest.mark.parametrize("name", NAMES)

MASK = ("collector", "mask")
TRAINS = {
    "loss": "value_network",
    "loss_actor": "actor_network",
    "loss_actor_bc": "actor_network",
    "loss_objective": "actor_network",
    "loss_entropy": "actor_network",
    "loss_qvalue": "qvalue_network",
    "loss_cql": "qvalue_network",
    "loss_value": "value_network",
    "loss_critic": "critic_network",
    "loss_alpha": "log_alpha",
    "loss_alpha_prime": "log_alpha_prime",
}


def total(out):
    return sum(term.sum() for term in terms(out).values())


def test_each_term_alone_equals_its_entry_and_trains_only_its_own_parameters(name):
    loss, batch = make(name), batch_for(name)
    out = call(loss, batch.copy())
    assert terms(out)
    for term, value in terms(out).items():
        alone = call(getattr(loss, term), batch.copy())
        assert_close(alone, value)
        found = gradients(value, loss)
        assert_close(gradients(alone, loss), found)
        owner = "critic_network" if (name, term) == ("Reinforce", "loss_value") else TRAINS[term]
        own = {path for path in found if path.split(".")[0] == owner}
        reached = {path for path, gradient in found.items() if gradient.any()}
        assert {path for path in own if not path.endswith("bias")} <= reached <= own, term
    assert all(weight.requires_grad for weight in loss.parameters())


@pytest.mark.parametrize("shape", [(), (1,), (2, 3), (2, 1, 2)])
def test_reductions_follow_from_none_and_leave_diagnostics_alone(name, shape):
    loss, batch = make(name), batch_for(name, shape)
    real = torch.arange(batch.numel()).reshape(shape) % 3 != 1
    loss.reduction = "none"
    plain = call(loss, batch.copy())
    weight = torch.rand(shape)
    batch[MASK], batch["priority_weight"] = real, weight
    outs = {}
    for loss.reduction in ("none", "sum", "mean"):
        outs[loss.reduction] = call(loss, batch)
        assert batch["td_error"].shape == shape
        assert not batch["td_error"].requires_grad
        assert not batch["td_error"][~real].any()
    for key, each in outs["none"].items():
        if key.startswith("loss"):
            assert_close(each, plain[key] * weight * real)
            expected = [each.sum(), each.sum() / real.sum()]
        else:
            assert (each.shape, each.requires_grad) == ((), False)
            expected = [each, each]
        assert_close([outs["sum"][key], outs["mean"][key]], expected)


def test_padding_reaches_neither_terms_nor_diagnostics_nor_gradients(name, monkeypatch):
    loss, batch = make(name), batch_for(name, (3,))
    # Noise that is the same for every row, so that it does not depend on the batch's size.
    for draw in ("randn_like", "rand_like"):
        monkeypatch.setattr(torch, draw, lambda x: torch.full_like(x, 0.3))
    monkeypatch.setattr(torch, "randn", lambda size, **_: torch.full(size, 0.3))
    short = call(loss, batch[:2].clone())
    batch[MASK] = torch.tensor([True, True, False])
    for junk in (0, 1e9, torch.nan):
        for value in batch.exclude(MASK).values(True, True):
            value[2] = junk if value.is_floating_point() or not junk else 10**9
        padded = call(loss, batch.copy())
        assert_close(dict(padded), dict(short))
        assert_close(gradients(total(padded), loss), gradients(total(short), loss))


def test_forward_uses_a_term_that_a_subclass_overrides(name):
    plain, batch = make(name), batch_for(name)
    twin, kind = copy.deepcopy(plain), type(plain)
    expected = terms(call(plain, batch.copy()))
    for term, value in expected.items():
        changed = {term: lambda self, batch, term=term: getattr(kind, term)(self, batch) * 0 + 7}
        twin.__class__ = type("Mine", (kind,), changed)
        assert_close(terms(call(twin, batch.copy())), expected | {term: value * 0 + 7})
        if name == "KLPENPPO":
            once = copy.deepcopy(twin)
            once(batch.copy())
            assert once.beta == 2


def test_the_batch_gains_only_the_priority(name):
    loss, batch = make(name), batch_for(name)
    before, tensors = batch.clone(), dict(batch.items(True, True))
    for method in [*(getattr(loss, term) for term in terms(loss(batch))), loss]:
        method(batch)
        assert set(batch.keys(True, True)) == {*tensors, "td_error"}
        assert all(batch[key] is tensor for key, tensor in tensors.items())
        assert (batch.exclude("td_error") == before).all()


def test_nested_keys_and_batch_shapes_change_nothing(name):
    outs = []
    for group, shape in [((), (6,)), (("team", "a"), (2, 3))]:
        torch.manual_seed(0)
        loss = make(name, group=group).set_keys(priority=("replay", "error"))
        batch = batch_for(name, (6,), group).reshape(shape)
        outs.append({**call(loss, batch), "error": batch["replay", "error"].flatten()})
    assert_close(*outs)


def test_agents_count_like_rows_unless_they_have_left(name):
    loss = make(name, group=("team",))
    batch = batch_for(name, (2,), ("team",), agents=(3,))
    present = torch.tensor([[True, False, True], [False, True, True]])
    rows = type(batch)(batch.to_dict(), [2, 3]).set(MASK, present)
    batch["team", "mask"] = present
    loss.reduction = "none"
    agents, rows = call(loss, batch), call(loss, rows)
    for term, value in terms(agents).items():
        assert_close(value, rows[term].sum(1) / 2)


@pytest.mark.parametrize("separate", [False, True])
def test_a_shared_encoder_is_one_network(name, separate):
    if name == "DQN" or (separate and name == "CQL"):
        pytest.skip("there is no such option")
    encoder = TensorDictModule(nn.Linear(3, 3), ["observation"], ["features"])
    loss = make(name, encoder=encoder, **({"separate_losses": True} if separate else {}))
    assert sum(weight.shape == (3, 3) for weight in loss.parameters()) == 1
    calls = []
    encoder.module.register_forward_hook(lambda *_: calls.append(1))
    out = loss(batch_for(name))
    assert len(calls) == 1 + separate or name in OFF_POLICY
    for term, value in terms(out).items():
        trains = TRAINS[term] == "actor_network" or not (separate or "alpha" in term)
        assert gradients(value, encoder)["module.weight"].any() == trains, term


def test_shapes_are_never_broadcast(name):
    loss, batch = make(name), batch_for(name, (4,))
    keys = ["advantage", "value_target"] if name in ON_POLICY else [("next", "reward")]
    for key in [*keys, "priority_weight"]:
        with pytest.raises(ValueError, match=r"has shape \[4, [14]\]|\[4, 4\]"):
            loss(batch.copy().set(key, torch.zeros(4, 4)))
        if key in keys:  # without its last dimension of 1, it means the same
            flat = batch.copy().set(key, batch[key][:, 0])
            if name in OFF_POLICY:
                flat["next"].update({k: batch["next", k][:, 0] for k in ("done", "terminated")})
            assert_close(dict(call(loss, flat)), dict(call(loss, batch.copy())))


def test_the_state_dict_and_a_deep_copy_hold_everything(name):
    loss, batch = make(name), batch_for(name)
    Learner(loss, torch.optim.Adam(loss.parameters(), lr=0.1)).update(batch.copy())
    loaded = make(name)
    loaded.load_state_dict(loss.state_dict())
    expected = dict(call(loss, batch.copy()))
    for other in (loaded, copy.deepcopy(loss)):
        assert_close(dict(call(other, batch.copy())), expected)


def test_it_runs_on_another_device_and_in_double(name):
    loss, batch = make(name).double(), batch_for(name)
    wide = batch.apply(lambda x: x.double() if x.is_floating_point() else x)
    assert {value.dtype for value in loss(wide).values()} == {torch.float64}
    if name != "REDQ":  # it reads which critics it drew
        out = make(name).to("meta")(batch.to("meta"))
        assert all(value.is_meta for value in out.values())


def test_captured_updates_equal_eager_ones(name, compiled):
    first, batch = make(name, hidden=()), batch_for(name)
    batch[MASK], batch["priority_weight"] = torch.arange(6) < 5, torch.rand(6)
    batch["td_error"], results = torch.zeros(6), []
    for loss, compile in ((first, False), (copy.deepcopy(first), True)):
        after = SoftUpdate(loss, tau=0.1).step if name in OFF_POLICY else None
        phase = Phase(torch.optim.Adam(loss.parameters(), lr=0.01, eps=1e-4), after=after)
        learner, seen = Learner(loss, [phase], compile=compile), batch.copy()
        torch.manual_seed(0)
        outs = [dict(learner.update(seen)) for _ in range(3)]
        assert learner.captured == compile
        results.append([outs, seen["td_error"], loss.state_dict()])
    assert len(compiled) == 1
    assert_close(*results)


def test_torch_compile_takes_it_whole(name):
    loss, batch = make(name, hidden=()), batch_for(name)
    if name in ("DQN", "ClipPPO"):  # the losses share this code, which is slow to trace
        batch[MASK], batch["priority_weight"] = torch.arange(6) < 5, torch.rand(6)
    torch.compiler.reset()
    twin, seen = copy.deepcopy(loss), batch.copy()
    expected = call(loss, batch)
    backend = "aot_eager" if name in ("REDQ", "KLPENPPO") else "eager"  # these two have state
    torch.manual_seed(0)
    out = torch.compile(twin, fullgraph=True, backend=backend)(seen)
    assert_close(dict(out), dict(expected))
    assert_close(seen["td_error"], batch["td_error"])
    torch.manual_seed(0)
    loss(batch)  # for it to adapt too
    assert_close(twin.state_dict(), loss.state_dict())
    assert_close(gradients(total(out), twin), gradients(total(expected), loss))


def test_lazily_stacked_rows_and_a_batch_with_a_device_change_nothing(name):
    loss, batch = make(name), batch_for(name)
    expected = dict(call(loss, batch.copy()))
    for other in (lazy_stack(batch.unbind(0)), batch.to("cpu")):
        assert_close(dict(call(loss, other)), expected)
