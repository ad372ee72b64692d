"""The speed of each loss, beside TorchRL's: `python benchmarks/losses.py PART [LOSS ...]`.

PART is `eager` (forward and backward), `update` (a whole update with Adam and the targets), or
`compiled` (the loss alone under torch.compile). Compiled code is cached, so a second run is quick.
"""

import argparse
import importlib
import os
import statistics
import time
import warnings
from unittest import mock

import torch
from common import header, race, row, verdict
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn

from canter._capture.compiler import cache_folder
from canter.trainers import Learner, Phase

ROWS, OBSERVATION, ACTIONS, WIDTH = 128, 8, 4, 128
OFF_POLICY = ["DQN", "DDPG", "TD3", "SAC", "DiscreteSAC", "REDQ", "CQL", "IQL"]
TEN = ["DQN", "DDPG", "TD3", "SAC", "REDQ", "CQL", "IQL", "A2C", "ClipPPO", "Reinforce"]
ALL = [*TEN, "DiscreteSAC", "PPO", "KLPENPPO"]


def build(library, name, **options):
    """The loss of either library. Both get the same weights."""
    modules, data, objectives = (
        importlib.import_module(f"{library}.{part}") for part in ("modules", "data", "objectives")
    )
    torch.manual_seed(0)
    spec = data.Bounded(-1, 1, (ACTIONS,))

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
    loss = getattr(objectives, f"{name}Loss")(*networks, **options)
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


def passes(loss, batch, backward=True):
    weights = [weight for weight in loss.parameters() if weight.requires_grad]

    def run():
        out = total(loss(batch.copy()))
        if backward:
            torch.autograd.grad(out, weights, allow_unused=True)

    return run


def torchrl_update(name, compile):
    loss, updater = build("torchrl", name)
    adam, batch = torch.optim.Adam(loss.parameters(), fused=True), batch_for(name)
    loss(batch.copy())  # fills what it works out at its first call

    def update(batch):
        total(loss(batch)).backward()
        adam.step()
        adam.zero_grad()
        if updater is not None:
            updater.step()

    step = torch.compile(update) if compile else update
    return lambda: step(batch.copy())


def canter_update(name, compile):
    loss, updater = build("canter", name)
    adam, batch = torch.optim.Adam(loss.parameters(), fused=True), batch_for(name)
    learner = Learner(loss, [Phase(adam, after=updater and updater.step)], compile=compile)

    def update():
        learner.update(batch.copy())
        assert learner.captured == compile

    return update


def warm(step):
    """The seconds that the first calls take."""
    start = time.perf_counter()
    for _ in range(3):
        step()
    return f"{time.perf_counter() - start:.0f}"


def eager(names):
    header("Forward and backward, us", "TorchRL", "canter", "Ratio", "Target")
    for name in names:
        sides = {lib: passes(build(lib, name)[0], batch_for(name)) for lib in ("torchrl", "canter")}
        theirs, ours = race(sides).values()
        row(name, f"{theirs:,.0f}", f"{ours:,.0f}", *verdict(theirs / ours, 1.3))


def update(names):
    header(
        *("Whole update, us", "TorchRL", "compiled", "canter", "captured"),
        *("Over TorchRL", "Over compiled", "Start-up s: TorchRL", "canter"),
    )
    ratios = []
    for name in names:
        torch.compiler.reset()
        steps = [torchrl_update(name, False), torchrl_update(name, True)]
        steps += [canter_update(name, False), canter_update(name, True)]
        start_up = warm(steps[1]), warm(steps[3])
        times = list(race(dict(enumerate(steps))).values())
        ratios.append((times[0] / times[3], min(times[:2]) / times[3]))
        row(name, *(f"{t:,.0f}" for t in times), *(f"{r:.2f}x" for r in ratios[-1]), *start_up)
    means = map(statistics.geometric_mean, zip(*ratios, strict=True))
    cells = ["{}, target {}".format(*verdict(*pair)) for pair in zip(means, (4, 1.5), strict=True)]
    row("Geometric mean", *[""] * 4, *cells, "", "")


def compiled(names):
    header("Loss alone, us", "Mode", "Backward", "TorchRL", "canter", "Ratio")
    for name in names:
        for mode in ("eager", "default", "reduce-overhead"):
            torch.compiler.reset()
            losses = {lib: build(lib, name)[0] for lib in ("torchrl", "canter")}
            for loss in losses.values():
                loss(batch_for(name))
                if mode != "eager":
                    loss.compile(mode=mode)
            for backward in (False, True):
                sides = {lib: passes(x, batch_for(name), backward) for lib, x in losses.items()}
                theirs, ours = race(sides).values()
                row(name, mode, backward, f"{theirs:,.0f}", f"{ours:,.0f}", f"{theirs / ours:.2f}x")


def main():
    parts = {"eager": eager, "update": update, "compiled": compiled}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("losses", nargs="*", metavar="LOSS", help=" ".join(ALL))
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    arguments = parser.parse_intermixed_args()
    if unknown := set(arguments.losses) - set(ALL):
        parser.error(f"no loss is named {unknown.pop()}; there are {' '.join(ALL)}")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(cache_folder() / "benchmarks")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    with mock.patch("common.time", wraps=time) as clock:
        clock.perf_counter = time.process_time if arguments.cpu_time else time.perf_counter
        parts[arguments.part](arguments.losses or TEN)


if __name__ == "__main__":
    main()
