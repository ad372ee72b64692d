"""Return estimators beside TorchRL's. Run it in the peers' environment."""

from functools import partial

import torch
from common import header, race, row, verdict
from torchrl.objectives.value import functional as theirs

from canter.objectives.value import functional as ours

torch.set_num_threads(1)
GAE = "generalized_advantage_estimate"
ROWS = [
    ("GAE", GAE, (1, 512), 12),
    ("GAE", GAE, (32, 512), 25),
    ("GAE", GAE, (300, 500), 10),
    ("TD(1)", "td1_return_estimate", (300, 500), 25),
    ("TD(lambda)", "td_lambda_return_estimate", (300, 500), 25),
]

header("Estimator", "canter", "TorchRL's faster form", "Ratio", "Target")
for label, name, shape, target in ROWS:
    value, next_value, reward = torch.randn(3, *shape, 1)
    done = torch.rand(*shape, 1) < 0.01
    first = {GAE: (0.99, 0.95, value), "td1_return_estimate": (0.99,)}.get(name, (0.99, 0.95))
    arguments = (*first, next_value, reward, done, done.clone())
    functions = {
        "canter": getattr(ours, name),
        "loop": getattr(theirs, name),
        "vectorised": getattr(theirs, f"vec_{name}"),
    }
    calls = {key: partial(function, *arguments) for key, function in functions.items()}
    torch.testing.assert_close(calls["canter"](), calls["loop"](), atol=1e-3, rtol=1e-3)
    times = race(calls, rounds=5, seconds=0.1)
    best = min(times["loop"], times["vectorised"])
    cells = f"{times['canter']:,.0f}", f"{best:,.0f}", *verdict(best / times["canter"], target)
    row(f"{label} {shape[0]}x{shape[1]}", *cells)
