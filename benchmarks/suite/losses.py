"""Each loss alone, and a whole update with it."""

from functools import partial

import torch
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

from .rows import Group, Row, both, compiled_for, part

ROWS, OBSERVATION, ACTIONS, WIDTH = 128, 8, 4, 128
OFF_POLICY = ["DQN", "DDPG", "TD3", "SAC", "DiscreteSAC", "REDQ", "CQL", "IQL"]
TEN = ["DQN", "DDPG", "TD3", "SAC", "REDQ", "CQL", "IQL", "A2C", "ClipPPO", "Reinforce"]
ALL = [*TEN, "DiscreteSAC", "PPO", "KLPENPPO"]


def build(library, name, device="cpu", **options):
    """The loss of either library. Both get the same weights."""
    modules, data, objectives = (part(library, x) for x in ("modules", "data", "objectives"))
    torch.manual_seed(0)
    spec = data.Bounded(-1, 1, (ACTIONS,), device=device)

    def mlp(outputs, inputs=OBSERVATION):
        activation = nn.ReLU if name in OFF_POLICY else nn.Tanh
        return modules.MLP(inputs, outputs, num_cells=[WIDTH] * 2, activation_class=activation)

    def reading(net, *keys):
        return TensorDictModule(net, ["observation"], list(keys))

    def stochastic():
        return modules.ProbabilisticActor(
            reading(nn.Sequential(mlp(2 * ACTIONS), NormalParamExtractor()), "loc", "scale"),
            ["loc", "scale"],
            spec=spec,
            distribution_class=modules.TanhNormal,
        )

    def critics(count):
        nets = [mlp(1, OBSERVATION + ACTIONS) for _ in range(count)]
        return [modules.ValueOperator(net, ["observation", "action"]) for net in nets]

    if name == "DQN":
        networks = [modules.QValueActor(mlp(ACTIONS), action_space="categorical")]
        options["action_space"] = "categorical"
    elif name == "DiscreteSAC":
        choice = {"distribution_class": torch.distributions.Categorical}
        actor = modules.ProbabilisticActor(reading(mlp(ACTIONS), "logits"), ["logits"], **choice)
        networks = [actor, [reading(mlp(ACTIONS), "action_value") for _ in range(2)]]
        options |= {"action_space": "categorical", "num_actions": ACTIONS}
    elif name in ("DDPG", "TD3"):
        actor = modules.Actor(nn.Sequential(mlp(ACTIONS), nn.Tanh()))
        networks = [actor, critics(2) if name == "TD3" else critics(1)[0]]
        options |= {"action_spec": spec} if name == "TD3" else {}
    elif name in OFF_POLICY:
        networks = [stochastic(), critics(10 if name == "REDQ" else 2)]
        networks += [modules.ValueOperator(mlp(1))] if name == "IQL" else []
    else:
        networks = [stochastic(), modules.ValueOperator(mlp(1))]
    loss = getattr(objectives, f"{name}Loss")(*networks, **options).to(device)
    loss.make_value_estimator(gamma=0.99)
    return loss, objectives.SoftUpdate(loss, tau=0.005) if name in OFF_POLICY else None


def batch_for(name):
    torch.manual_seed(1)
    done = torch.rand(ROWS, 1) < 0.2
    after = {"observation": torch.randn(ROWS, OBSERVATION), "reward": torch.randn(ROWS, 1)}
    after |= {"done": done, "terminated": done & (torch.rand(ROWS, 1) < 0.5)}
    batch = TensorDict(observation=torch.randn(ROWS, OBSERVATION), next=after, batch_size=[ROWS])
    if name in ("DQN", "DiscreteSAC"):
        return batch.set("action", torch.randint(ACTIONS, (ROWS,)))
    batch["action"] = 1.8 * torch.rand(ROWS, ACTIONS) - 0.9
    if name not in OFF_POLICY:
        batch["action_log_prob"] = -2.5 - torch.rand(ROWS)
        batch["loc"], batch["scale"] = torch.randn(ROWS, ACTIONS), 1 + torch.rand(ROWS, ACTIONS)
        for key in ("advantage", "value_target", "state_value"):
            batch[key] = torch.randn(ROWS, 1)
    return batch


def total(out):
    """Like `Learner`, without the term of CQL's that only stands in for another."""
    return sum(x for key, x in out.items() if key.startswith("loss") and key != "loss_actor_bc")


def batch_on(name, device):
    return batch_for(name).apply(lambda x: x.to(device))


def passes(library, name, mode, backward, device):
    made = {} if mode == "eager" else compiled_for(name, mode, device)
    batch = batch_on(name, device)
    if library not in made:
        made[library] = loss = build(library, name, device)[0]
        loss(batch.copy())  # fills what it works out at its first call
        if mode != "eager":
            loss.compile(mode="default" if mode == "compiled" else mode)
    loss = made[library]
    weights = [weight for weight in loss.parameters() if weight.requires_grad]

    def run():
        if mode == "reduce-overhead" and device.type == "cuda":
            torch.compiler.cudagraph_mark_step_begin()
        out = total(loss(batch.copy()))
        if backward:
            torch.autograd.grad(out, weights, allow_unused=True)

    return run


def torchrl_update(name, compile, device):
    loss, updater = build("torchrl", name, device)
    adam, batch = torch.optim.Adam(loss.parameters(), fused=True), batch_on(name, device)
    loss(batch.copy())

    def update(batch):
        total(loss(batch)).backward()
        adam.step()
        adam.zero_grad()
        if updater is not None:
            updater.step()

    if compile:
        compiled_for(name, "update")
    step = torch.compile(update) if compile else update
    return lambda: step(batch.copy())


def canter_update(name, compile, device):
    trainers, (loss, updater) = part("canter", "trainers"), build("canter", name, device)
    adam, batch = torch.optim.Adam(loss.parameters(), fused=True), batch_on(name, device)
    phase = trainers.Phase(adam, after=updater and updater.step)
    learner = trainers.Learner(loss, [phase], compile=compile)

    def update():
        learner.update(batch.copy())
        assert learner.captured == compile

    return update


def update_row(name):
    sides = {
        "canter, eager": partial(canter_update, name, False),
        "canter, captured": partial(canter_update, name, True),
        "TorchRL, eager": partial(torchrl_update, name, False),
        "TorchRL, compiled": partial(torchrl_update, name, True),
    }
    return Row(name, sides, {"TorchRL, eager": None, "TorchRL": None})


def alone(mode):
    return [
        Row(f"{name}, {passed}", both(passes, name, mode, backward), {"TorchRL": None})
        for name in TEN
        for passed, backward in (("forward", False), ("with backward", True))
    ]


EAGER = [Row(name, both(passes, name, "eager", True), {"TorchRL": 1}) for name in TEN]
FORWARD = [Row(name, both(passes, name, "eager", False), {"TorchRL": None}) for name in TEN]
UPDATES = [update_row(name) for name in TEN]

GROUPS = [
    Group("losses/eager", "µs", EAGER, rounds=101),
    Group("losses/forward", "µs", FORWARD, rounds=7),
    Group("losses/update", "µs", UPDATES, mean_targets={"TorchRL, eager": 4, "TorchRL": 1.5}),
    Group("losses/compiled", "µs", alone("compiled"), rounds=7),
    Group("losses/reduce-overhead", "µs", alone("reduce-overhead"), rounds=7),
]
