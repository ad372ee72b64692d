"""The smaller losses, layers, distributions and transforms beside TorchRL's, on equal inputs.

Each case builds its part from a library, and returns tensors. It exits with 1 if they differ in any
way but those in `EXPECTED`, which docs/torchrl.md explains.
"""

import importlib
import sys
import warnings
from types import SimpleNamespace

import torch
from common import header, row
from losses_parity import TOLERANCE, FixedNoise, difference
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor
from tensordict.nn import TensorDictModule as Module
from torch import nn

ROWS, CASES = 16, {}
EXPECTED = {"distributions": {"TanhDelta off centre"}}


def case(function):
    CASES[function.__name__] = function


def library(name):
    parts = "data", "envs", "modules", "objectives", "objectives.multiagent"
    found = [importlib.import_module(f"{name}.{part}") for part in parts]
    found += [
        importlib.import_module(f"{name}.modules.models.{x}") for x in ("multiagent", "batchrenorm")
    ]
    return SimpleNamespace(**{k: x for module in found for k, x in vars(module).items()})


def numbers(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def weighted(module, seed=0):
    """Weights that depend only on their order and shapes."""
    for index, weight in enumerate(module.parameters()):
        weight.data = 0.4 * numbers(*weight.shape, seed=100 * seed + index)
    return module


def steps(action, agents=()):
    ended = numbers(ROWS, 1, seed=4) > 0.7
    after = {"reward": numbers(ROWS, 1, seed=3), "terminated": ended, "done": ended.clone()}
    after["observation"] = numbers(ROWS, *agents, 3, seed=2)
    return TensorDict(
        observation=numbers(ROWS, *agents, 3, seed=1), action=action, next=after, batch_size=ROWS
    )


def moves():
    return steps(numbers(ROWS, 2).tanh())


def choices():
    return steps(torch.arange(ROWS) % 4)


def terms(loss, batch):
    """Each term, the priorities, and the size of the term's gradient for each trained network."""
    with FixedNoise():
        out = loss(batch)
    weights = [(name, x) for name, x in loss.named_parameters() if x.requires_grad]
    found = {"td_error": batch["td_error"].flatten()} if "td_error" in batch else {}
    for term in [key for key in out.keys() if key.startswith("loss")]:  # noqa: SIM118
        slopes = torch.autograd.grad(
            out[term], [x for _, x in weights], retain_graph=True, allow_unused=True
        )
        sizes = dict.fromkeys(("actor", "qvalue", "mixer", "alpha", "value"), 0.0)
        for (name, _), slope in zip(weights, slopes, strict=True):
            part = next(part for part in sizes if part in name.split(".")[0])
            sizes[part] += 0 if slope is None else float(slope.square().sum())
        found |= {term: out[term], f"{term} gradient": torch.tensor([*sizes.values()]).sqrt()}
    return found


def gaussian(rl):
    net = nn.Sequential(weighted(rl.MLP(3, 4, 1, 8), 1), NormalParamExtractor())
    net = Module(net, ["observation"], ["loc", "scale"])
    return rl.ProbabilisticActor(net, ["loc", "scale"], distribution_class=rl.TanhNormal)


def critics(rl, outputs=1, **options):
    nets = (weighted(rl.MLP(5, outputs, 1, 8, **options), seed) for seed in (2, 3))
    return [rl.ValueOperator(net, ["observation", "action"]) for net in nets]


def greedy(rl):
    return rl.QValueActor(weighted(rl.MLP(3, 4, 1, 8)), action_space="categorical")


@case
def crossq_without_statistics(rl):
    return terms(rl.CrossQLoss(gaussian(rl), critics(rl), target_entropy=-2), moves())


@case
def crossq(rl):
    options = {"norm_class": rl.BatchRenorm1d, "norm_kwargs": {"num_features": 8}}
    return terms(rl.CrossQLoss(gaussian(rl), critics(rl, **options), target_entropy=-2), moves())


@case
def tqc(rl):
    loss = rl.TQCLoss(gaussian(rl), critics(rl, 7), num_qvalue_nets=2, target_entropy=-2)
    return terms(loss, moves())


@case
def td3_bc(rl):
    actor = rl.Actor(nn.Sequential(weighted(rl.MLP(3, 2, 1, 8)), nn.Tanh()))
    return terms(rl.TD3BCLoss(actor, critics(rl), bounds=(-1, 1)), moves())


@case
def bc(rl):
    return terms(rl.BCLoss(gaussian(rl)), moves())


@case
def bc_of_a_deterministic_actor(rl):
    return terms(rl.BCLoss(rl.Actor(weighted(rl.MLP(3, 2, 1, 8))), loss_function="l2"), moves())


@case
def discrete_cql(rl):
    return terms(rl.DiscreteCQLLoss(greedy(rl), action_space="categorical"), choices())


@case
def discrete_iql(rl):
    net = Module(weighted(rl.MLP(3, 4, 1, 8)), ["observation"], ["logits"])
    actor = rl.ProbabilisticActor(
        net, ["logits"], distribution_class=torch.distributions.Categorical
    )
    each = [
        Module(weighted(rl.MLP(3, 4, 1, 8), seed), ["observation"], ["state_action_value"])
        for seed in (2, 3)
    ]
    value = rl.ValueOperator(weighted(rl.MLP(3, 1, 1, 8), 4), ["observation"])
    return terms(rl.DiscreteIQLLoss(actor, each, value, action_space="categorical"), choices())


@case
def distributional_dqn(rl):
    net, support = weighted(rl.MLP(3, (11, 4), 1, 8)), torch.linspace(-3, 3, 11)
    actor = rl.DistributionalQValueActor(net, support, action_space="one_hot")
    return terms(
        rl.DistributionalDQNLoss(actor, gamma=0.9), steps(torch.eye(4).repeat(4, 1).long())
    )


def team(rl, mixer, reads):
    keys = [("agents", name) for name in ("action", "action_value", "chosen_action_value")]
    net = rl.SafeSequential(
        Module(weighted(rl.MLP(3, 4, 1, 8)), ["observation"], [keys[1]]),
        rl.QValueModule("categorical", action_value_key=keys[1], out_keys=keys),
    )
    loss = rl.QMixerLoss(
        net, Module(mixer, [keys[2], *reads], ["chosen_action_value"]), action_space="categorical"
    )
    action = (torch.arange(2 * ROWS) % 4).view(ROWS, 2)
    batch = steps(action, agents=[2])
    batch["agents"] = TensorDict(action=batch.pop("action"), batch_size=[ROWS, 2])
    return terms(loss, batch)


@case
def qmix(rl):
    mixer = rl.QMixer((2, 3), 5, 2, "cpu")
    for seed, name in enumerate(("hyper_w_1", "hyper_b_1", "hyper_w_final", "V")):
        weighted(getattr(mixer, name), seed)
    return team(rl, mixer, ["observation"])


@case
def vdn(rl):
    return team(rl, rl.VDNMixer(2, "cpu"), [])


@case
def batch_renorm(rl):
    layer, found = weighted(rl.BatchRenorm1d(3, warmup_steps=2, momentum=0.1)), {}
    for step in range(4):
        found[f"batch {step}"] = layer(1 + 3 * numbers(ROWS, 3, seed=step))
    return found | {"eval": layer.eval()(numbers(2, 3))}


@case
def noisy_linear(rl):
    layer = weighted(rl.NoisyLinear(3, 2))
    layer.weight_epsilon.copy_(numbers(2, 3)), layer.bias_epsilon.copy_(numbers(2))
    with rl.set_exploration_type(rl.ExplorationType.RANDOM):
        noisy = layer(numbers(4, 3))
    with rl.set_exploration_type(rl.ExplorationType.DETERMINISTIC):
        return {"noisy": noisy, "plain": layer(numbers(4, 3))}


@case
def networks(rl):
    pixels, found = numbers(2, 3, 40, 40), {}
    for name, arguments, inputs in (
        ("DuelingCnnDQNet", [3], [pixels]),
        ("DdpgMlpActor", [2], [numbers(2, 3)]),
        ("DdpgMlpQNet", [], [numbers(2, 3), numbers(2, 2)]),
        ("DdpgCnnActor", [2], [pixels]),
        ("DdpgCnnQNet", [], [pixels, numbers(2, 2)]),
    ):
        (net := getattr(rl, name)(*arguments))(*inputs)
        out = weighted(net)(*inputs)
        found[name] = out[0] if isinstance(out, tuple) else out
    return found


@case
def distributions(rl):
    loc, scale, x = numbers(5, 2), numbers(5, 2, seed=1).exp(), numbers(5, 2, seed=2).tanh()
    cut, point = rl.TruncatedNormal(loc, scale), rl.TanhDelta(loc, low=-2.0, high=2.0)
    return {
        "TruncatedNormal.log_prob": cut.log_prob(x),
        "TruncatedNormal.entropy": cut.entropy(),
        "TruncatedNormal.mode": cut.mode,
        "TanhDelta.sample": point.sample(),
        "TanhDelta off centre": rl.TanhDelta(loc, low=-2.0, high=3.0).sample(),
    }


@case
def transforms(rl):
    pixels, found = numbers(2, 1, 3, 9, 12), {}
    for transform in (
        rl.CenterCrop(4, 6, in_keys=["x"]),
        rl.PermuteTransform((-1, -3, -2), in_keys=["x"]),
        rl.SqueezeTransform(dim=-4, in_keys=["x"]),
        rl.DTypeCastTransform(torch.float32, torch.int32, in_keys=["x"]),
    ):
        out = transform(TensorDict(x=10 * pixels, batch_size=2))["x"]
        found[type(transform).__name__] = torch.cat([out.flatten(), torch.tensor(out.shape)])
    batch = moves()
    batch["next", "done"][-1] = True
    return found | {"Reward2Go": rl.Reward2GoTransform(0.9, out_keys=["sum"]).inv(batch)["sum"]}


@case
def vmas(rl):
    env = rl.VmasEnv("balance", num_envs=2, seed=3)
    env.set_seed(5)
    action = numbers(2, 3, 2).tanh()
    after = env.rollout(8, lambda td: td.set(("agents", "action"), action))["next", "agents"]
    return {"observation": after["observation"], "reward": after["reward"]}


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    header("Part", "Largest relative difference of the rest", "Differs in")
    libraries, surprises = [library(name) for name in ("canter", "torchrl")], 0
    for name in sys.argv[1:] or CASES:
        ours, theirs = (CASES[name](own) for own in libraries)
        gaps = {key: difference(ours[key].flatten(), x.flatten()) for key, x in theirs.items()}
        differing = {key: gap for key, gap in gaps.items() if not gap <= TOLERANCE}
        surprises += differing.keys() != EXPECTED.get(name, set())
        rest = max((gap for key, gap in gaps.items() if key not in differing), default=0)
        row(name, f"{rest:.0e}", ", ".join(f"{key} ({gap:.1e})" for key, gap in differing.items()))
    sys.exit(f"{surprises} cases are not as expected" if surprises else 0)


if __name__ == "__main__":
    main()
