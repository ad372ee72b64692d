"""Each term and its gradients beside TorchRL's, on equal weights, data and noise.

It exits with 1 if they differ in any way but those in `EXPECTED`, which docs/torchrl.md explains.
"""

import math
import sys
import warnings

import torch
from common import header, row
from suite.losses import ALL, ROWS, batch_for, build
from tensordict import TensorDict
from torch.utils._python_dispatch import TorchDispatchMode

TOLERANCE = 1e-4
CASES = [
    *((name, {}) for name in ALL),
    ("DQN", {"double_dqn": True, "loss_function": "smooth_l1"}),
    ("DQN", {"steps": True}),
    ("DQN", {"weights": True}),
    ("DDPG", {"delay_actor": True}),
    ("SAC", {"alpha_init": 0.3, "loss_function": "l2"}),
    ("SAC", {"delay_actor": True}),
    ("DiscreteSAC", {"alpha_init": 0.3}),
    ("CQL", {"temperature": 2.0, "min_q_weight": 3.0, "deterministic_backup": False}),
    ("CQL", {"max_q_backup": True}),
    ("CQL", {"delay_actor": True}),
    ("CQL", {"with_lagrange": True, "lagrange_thresh": 2.0}),
    ("IQL", {"expectile": 0.8, "temperature": 3.0}),
    ("ClipPPO", {"normalize_advantage": True, "clip_value": True}),
    ("A2C", {"estimator": "GAE"}),
    ("A2C", {"estimator": "VTrace"}),
]


def both(*terms):
    return {f"{term}{part}" for term in terms for part in ("", " gradient")}


EXPECTED = {
    ("REDQ",): both("loss_alpha"),
    ("KLPENPPO",): {"loss_objective gradient"},
    ("DQN", ("weights", True)): both("loss"),
    ("SAC", ("delay_actor", True)): {"td_error", *both("loss_qvalue")},
    ("CQL", ("delay_actor", True)): {"td_error", *both("loss_qvalue", "loss_cql")},
    ("A2C", ("estimator", "VTrace")): both("loss_objective", "loss_critic"),
}


class FixedNoise(TorchDispatchMode):
    """Draws depend only on the place within an action, whatever their order and batching."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        out = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and out.is_floating_point() and out.ndim:
            noise = torch.linspace(0.1, 0.8, out.shape[-1])
            if func._opname == "uniform_" and len(args) > 1:
                noise = args[1] + ((args[2] if len(args) > 2 else 1) - args[1]) * noise
            if func._opname == "normal" and torch.is_tensor(args[0]):
                noise = args[0] + args[1] * noise
            out.copy_(noise)
        return out


def groups(loss):
    """For each trained part, its weights by name. An ensemble's have one for each member."""
    found = {name: {"": [x]} for name, x in loss.named_parameters(recurse=False)}
    for part in ("actor_network", "qvalue_network", "value_network", "critic_network"):
        if isinstance(network := getattr(loss, part, None), torch.nn.ModuleList):
            members = [TensorDict.from_module(member) for member in network]
        elif network is not None:
            members = [getattr(loss, f"{part}_params")]
        else:
            continue
        found[part] = {key: [m[key] for m in members] for key in members[0].keys(True, True)}
    return found


def results(library, name, steps=False, weights=False, estimator=None, **options):
    """Each term's value and gradients, and the priorities."""
    loss, batch = build(library, name, **options)[0], batch_for(name)
    with torch.no_grad():
        for part in ("actor", "qvalue", "value"):
            if getattr(loss, f"delay_{part}", name == "IQL" and part == "qvalue"):
                _move_target(loss, f"target_{part}_network", alike=name == "REDQ")
        if hasattr(loss, "log_alpha_prime"):
            loss.log_alpha_prime.fill_(math.log(2))
    if steps:
        batch["steps_to_next_obs"] = 1 + torch.arange(ROWS) % 3
    if weights:
        batch["priority_weight"] = torch.linspace(0.1, 1, ROWS)
    if estimator:
        kinds = sys.modules[f"{library}.objectives"].ValueEstimators
        loss.make_value_estimator(kinds[estimator], gamma=0.9)
        batch = batch.exclude("advantage", "value_target", "state_value").refine_names("time")
    with FixedNoise():
        out = loss(batch)
    found = {"td_error": (batch["td_error"].flatten(), None)} if "td_error" in batch else {}
    for term in [key for key in out.keys() if key.startswith("loss")]:  # noqa: SIM118
        loss.zero_grad()
        out[term].backward(retain_graph=True)
        parts = [
            torch.zeros(x.numel()) if x.grad is None else x.grad.flatten()
            for _, part in sorted(groups(loss).items())
            for _, members in sorted(part.items())
            for x in members
            if x.requires_grad
        ]
        found[term] = out[term].detach(), torch.cat(parts)
    return found


def _move_target(loss, name, alike):
    """Make a target differ from its network. If its members are `alike`, any subset will do."""
    if isinstance(ours := loss._modules.get(name), torch.nn.Module):
        if alike:
            for member in ours[1:]:
                member.load_state_dict(ours[0].state_dict())
        tensors = list(ours.parameters())
    else:
        tensors = list(getattr(loss, f"{name}_params").values(True, True))
        for stacked in tensors if alike else ():
            stacked.copy_(stacked[0].clone())
    for tensor in tensors:
        tensor.mul_(0.9)


def difference(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-3)).item()


def main():
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    header("Loss", "Options", "Largest relative difference of the rest", "Differs in")
    surprises = 0
    for name, options in CASES:
        ours, theirs = (results(library, name, **options) for library in ("canter", "torchrl"))
        gaps = {}
        for term, (value, gradient) in theirs.items():
            gaps[term] = difference(ours[term][0], value)
            if gradient is not None:
                gaps[f"{term} gradient"] = difference(ours[term][1], gradient)
        differing = {key: gap for key, gap in gaps.items() if not gap <= TOLERANCE}
        surprises += differing.keys() != EXPECTED.get((name, *options.items()), set())
        rest = max((gap for key, gap in gaps.items() if key not in differing), default=0)
        listed = ", ".join(f"{key} ({gap:.1e})" for key, gap in differing.items())
        row(name, ", ".join(f"{k}={v}" for k, v in options.items()), f"{rest:.0e}", listed)
    sys.exit(f"{surprises} cases are not as expected" if surprises else 0)


if __name__ == "__main__":
    main()
