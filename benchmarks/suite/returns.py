"""Return estimators."""

from functools import partial

import torch

from .rows import Group, Row, part

GAE = "generalized_advantage_estimate"


def estimate(library, name, shape, tensor_gamma, device):
    value, next_value, reward = torch.randn(3, *shape, 1, device=device)
    done = torch.rand(*shape, 1, device=device) < 0.01
    gamma = 0.98 + 0.02 * torch.rand_like(value) if tensor_gamma else 0.99
    plain = name.removeprefix("vec_")
    first = {GAE: (gamma, 0.95, value), "td_lambda_return_estimate": (gamma, 0.95)}
    flags = [done] if name == "td0_return_estimate" else [done, done.clone()]
    arguments = (*first.get(plain, (gamma,)), next_value, reward, *flags)
    run = partial(getattr(part(library, "objectives.value.functional"), name), *arguments)
    if library != "canter":
        ours = getattr(part("canter", "objectives.value.functional"), plain)
        torch.testing.assert_close(run(), ours(*arguments), atol=1e-3, rtol=1e-3)
    return run


def row(label, name, shape, target, tensor_gamma=False):
    forms = {"canter": ("canter", name), "TorchRL": ("torchrl", name)}
    if name != "td0_return_estimate":
        forms["TorchRL, vectorised"] = "torchrl", f"vec_{name}"
    sides = {key: partial(estimate, *form, shape, tensor_gamma) for key, form in forms.items()}
    return Row(f"{label} {shape[0]}x{shape[1]}", sides, {"TorchRL": target})


ROWS = [
    row("GAE", GAE, (1, 512), 12),
    row("GAE", GAE, (32, 512), 25),
    row("GAE", GAE, (300, 500), 10),
    row("GAE, tensor gamma,", GAE, (32, 512), None, tensor_gamma=True),
    row("TD(0)", "td0_return_estimate", (300, 500), 1),
    row("TD(1)", "td1_return_estimate", (300, 500), 25),
    row("TD(lambda)", "td_lambda_return_estimate", (300, 500), 25),
]
GROUPS = [Group("returns", "µs", ROWS)]
