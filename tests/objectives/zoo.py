"""Every loss on small networks, with a batch that fits it."""

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn

from canter import objectives
from canter.data import Bounded
from canter.modules import (
    MLP,
    MaskedCategorical,
    NormalParamExtractor,
    ProbabilisticActor,
    QValueModule,
    TanhNormal,
)

OFF_POLICY = ["DQN", "DDPG", "TD3", "SAC", "DiscreteSAC", "REDQ", "CQL", "IQL"]
ON_POLICY = ["A2C", "PPO", "ClipPPO", "KLPENPPO", "Reinforce"]
NAMES = OFF_POLICY + ON_POLICY
DISCRETE = ["DQN", "DiscreteSAC"]
LOW, HIGH = -1.0, 2.0


def make(name, *, encoder=None, group=(), hidden=(8,), **options):
    """`encoder` turns "observation" into 3 "features" for all networks. Keys lie under `group`."""

    def key(name):
        return (*group, name) if group else name

    def network(reads, writes, size, *after):
        first = "features" if encoder else key("observation")
        layers = MLP(3 + 2 * len(reads), size, num_cells=hidden)
        layers = nn.Sequential(layers, *after) if after else layers
        head = TensorDictModule(layers, [first, *map(key, reads)], list(map(key, writes)))
        return TensorDictSequential(encoder, head) if encoder else head

    def stochastic():
        return ProbabilisticActor(
            network([], ["loc", "scale"], 4, NormalParamExtractor()),
            [key("loc"), key("scale")],
            [key("action")],
            distribution_class=TanhNormal,
            distribution_kwargs={"low": LOW, "high": HIGH},
            return_log_prob=True,
        )

    def q():
        return network(["action"], ["state_action_value"], 1)

    def v():
        return network([], ["state_value"], 1)

    if name == "DQN":
        writes = [key(k) for k in ("action", "action_value", "chosen_action_value")]
        head = QValueModule("categorical", key("action_value"), key("legal"), writes)
        networks = [TensorDictSequential(network([], ["action_value"], 4), head)]
        defaults = {"double_dqn": True}
    elif name == "DiscreteSAC":
        actor = ProbabilisticActor(
            network([], ["logits"], 4),
            {"logits": key("logits"), "mask": key("legal")},
            [key("action")],
            distribution_class=MaskedCategorical,
        )
        networks = [actor, network([], ["action_value"], 4)]
        defaults = {"action_space": "categorical", "num_actions": 4, "alpha_init": 0.5}
    elif name in ("DDPG", "TD3"):
        networks = [network([], ["action"], 2, nn.Tanh()), q()]
        defaults = {"bounds": (LOW, HIGH)} if name == "TD3" else {}
    elif name in ("SAC", "REDQ", "CQL"):
        networks = [stochastic(), q()]
        defaults = {"action_spec": Bounded(LOW, HIGH, (2,)), "alpha_init": 0.5}
        defaults |= {"num_qvalue_nets": 4 if hidden else 3} if name == "REDQ" else {}
        defaults |= {"with_lagrange": True, "num_random": 3} if name == "CQL" else {}
    else:
        networks = [stochastic(), q(), v()] if name == "IQL" else [stochastic(), v()]
        defaults = {}
    loss = getattr(objectives, f"{name}Loss")(*networks, **(defaults | options))
    if group:
        names = {"value": "state_value", "priority": "td_error"}
        known = vars(loss.tensor_keys).keys() - {
            "sample_log_prob",
            "action_mask",
            "priority_weight",
        }
        loss.set_keys(**{n: key(names.get(n, n)) for n in known - {"priority"}})
    with torch.no_grad():  # or a target could not be told from its network
        for path, weight in loss.state_dict().items():
            if path.startswith("target_") and "." in path and weight.is_floating_point():
                weight.add_(0.1 * torch.randn_like(weight))
    return loss


def batch_for(name, shape=(6,), group=(), agents=()):
    size = (*shape, *agents)

    def step():
        legal = torch.rand(*size, 4) < 0.6
        legal[..., 1] = True
        return {"observation": torch.randn(*size, 3), "legal": legal}

    done = torch.rand(*size, 1) < 0.4
    now, after = step(), step()
    after |= {"reward": torch.randn(*size, 1), "done": done}
    after["terminated"] = done & (torch.rand(*size, 1) < 0.6)
    if name in DISCRETE:
        now["action"] = torch.rand(*size, 4).where(now["legal"], -1).argmax(-1)
    else:
        now["action"] = LOW + (HIGH - LOW) * (0.05 + 0.9 * torch.rand(*size, 2))
    if name in ON_POLICY:
        now["action_log_prob"] = -2 - torch.rand(size)
        now |= {k: torch.randn(*size, 1) for k in ("advantage", "value_target", "state_value")}
    now, after = TensorDict(now, size), TensorDict(after, size)
    if group:
        return TensorDict({group: now, ("next", *group): after}, shape)
    return now.set("next", after)


def terms(out):
    return {name: value for name, value in out.items() if name.startswith("loss")}


def call(method, batch, seed=0):
    """With the same noise each time. A loss that adapts is put back as it was."""
    loss = getattr(method, "__self__", method)
    beta = getattr(loss, "beta", torch.zeros(())).clone()
    torch.manual_seed(seed)
    out = method(batch)
    if hasattr(loss, "beta"):
        loss.beta = beta
    return out


def gradients(value, module):
    weights = dict(module.named_parameters())
    found = torch.autograd.grad(
        value.sum(), list(weights.values()), materialize_grads=True, retain_graph=True
    )
    return dict(zip(weights, found, strict=True))
