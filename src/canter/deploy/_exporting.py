"""A trained policy as one file, which runs without canter."""

import json
import keyword
import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from canter._errors import UsageError
from canter._keys import Leaves, as_path, leaves
from canter._sources.env_source import Env
from canter._sources.preprocessed import beneath
from canter._storage.atomic import atomic_write
from canter._storage.generators import forked
from canter.deploy import _omissions
from canter.deploy._formats import FORMATS, Tensors
from canter.deploy._loading import open_run, step_of
from canter.deploy._policy import Step
from canter.envs import EnvBase, ExplorationType, set_exploration_type
from canter.record._files import check_place
from canter.search._base import Search

VERSION = 1
_ROWS, _STEPS = 32, 4  # of the check


def export_policy(
    folder: str | os.PathLike[str],
    file: str | os.PathLike[str],
    *,
    env: Env | None = None,
    best: bool = False,
    trust_code: bool = False,
    **objects: object,
) -> dict[str, Any]:
    """Write a run's policy as `file`, whose name ends in .onnx or .pt2, and return its description.

    The file maps batches of the env's own arrays, by name, to its actions. It is published only
    if it agrees with the policy on observations from the env. Whatever it cannot hold, such as a
    frame skip, is named in a warning. The keywords are those of `load_policy`.

    >>> import tempfile
    >>> from canter.trainers import PPOTrainer, export_policy
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = PPOTrainer("CartPole-v1", total_frames=1024, out=folder, progress=False).train()
    ...     export_policy(folder, f"{folder}/policy.pt2")["inputs"]
    {'observation': {'shape': [4], 'dtype': 'float32'}}
    """
    target = Path(file).expanduser()
    if target.suffix not in FORMATS:
        raise UsageError(f"an export's name ends in .onnx or .pt2, unlike {target}")
    check_place(target)
    module, source, _ = open_run(Path(folder), env, best, trust_code, **objects)
    with forked(0), torch.no_grad(), source.sample() as sample:
        notes = [*_omissions.of_transforms(sample)]
        extras: Any = []
        if isinstance(module, Search):
            if not isinstance(module := getattr(module, "network", None), nn.Module):  # type: ignore[assignment]
                raise UsageError("this policy is a tree search with no network to export")
            extras = module.out_keys
            notes.append("the file holds the network alone, which plays worse than its search")
        step = step_of(module, source, sample).requires_grad_(False)
        notes[:0] = _omissions.of_env(
            sample, step.normalization.included if step.normalization else []
        )
        with set_exploration_type(ExplorationType.DETERMINISTIC):
            observations = _observations(step, sample)
            program = _Program(step, observations[0], extras)
            cases = program.cases(observations)
            description = _description(program, *cases[0], notes)
            data, run = FORMATS[target.suffix](program, cases[0][0], json.dumps(description))
    _check(run, cases)
    with atomic_write(target) as out:
        out.write(data)
    for note in notes:
        warnings.warn(note, stacklevel=2)
    return description


class _Program(nn.Module):
    """A step with flat names. Each state comes in under its name, and goes out as next_name."""

    def __init__(self, step: Step, example: Leaves, extras: Iterable[Any]) -> None:
        super().__init__()
        actions, state, _ = step(example, {})
        self.step, self.zeros = step, {path: torch.zeros_like(x) for path, x in state.items()}
        self.observed = {port.path: _identifier(port.name) for port in step.ports}
        self.states = {path: _identifier(*path) for path in state}
        self.outputs = {port.path: _identifier(port.name) for port in step.env_ports.actions}
        self.outputs |= {p: _identifier(*p) for p in map(as_path, extras) if p not in actions}
        self.outputs |= {("next", *path): f"next_{name}" for path, name in self.states.items()}
        names = [*self.observed.values(), *self.states.values(), *self.outputs.values()]
        if twice := [name for name in names if names.count(name) > 1]:
            raise UsageError(f'the export would have two arrays called "{twice[0]}": rename one')

    def forward(self, **inputs: Tensor) -> Tensors:
        observed, state = (
            {p: inputs[name] for p, name in x.items()} for x in (self.observed, self.states)
        )
        actions, _, out = self.step(observed, state)
        return {name: (out | actions)[path] for path, name in self.outputs.items()}

    def cases(self, observations: list[Leaves]) -> list[tuple[Tensors, Tensors]]:
        """Inputs and outputs of steps that follow each other, and of batches of other sizes."""
        cases, state = [], {self.states[path]: x for path, x in self.zeros.items()}
        for observation in observations:
            inputs = {self.observed[path]: x for path, x in observation.items()} | state
            cases.append((inputs, out := self(**inputs)))
            state = {name: out[f"next_{name}"] for name in state}
        few = [{name: x[:count] for name, x in inputs.items()} for count in (1, 2, 3)]
        return cases + [(inputs, self(**inputs)) for inputs in few]


def _identifier(*parts: str) -> str:
    name = re.sub(r"\W|^(?=\d)", "_", "_".join(parts), flags=re.ASCII)
    return f"{name}_" if keyword.iskeyword(name) or name == "self" else name


def _observations(step: Step, env: EnvBase) -> list[Leaves]:
    """Batches of what the env shows under random actions."""
    env = beneath(env)
    env.set_seed(0)
    count = _ROWS * _STEPS
    data = env.rollout(-(-count // env.batch_size.numel()), break_when_any_done=False)
    observed = leaves(data.cpu().reshape(-1)[:count])
    raw = {port.path: port.outward(observed[port.path]) for port in step.ports}
    return [{path: x[i::_STEPS].contiguous() for path, x in raw.items()} for i in range(_STEPS)]


def _description(
    program: _Program, inputs: Tensors, outputs: Tensors, notes: list[str]
) -> dict[str, object]:
    def described(arrays: Mapping[str, Tensor]) -> dict[str, object]:
        return {
            name: {"shape": list(x.shape[1:]), "dtype": str(x.dtype).removeprefix("torch.")}
            for name, x in arrays.items()
        }

    return {
        "format": "canter.export",
        "version": VERSION,
        "inputs": described(inputs),
        "outputs": described(outputs),
        "state": {name: f"next_{name}" for name in program.states.values()},
        "notes": notes,
    }


def _check(run: Callable[[Tensors], Tensors], cases: list[tuple[Tensors, Tensors]]) -> None:
    found = [run(inputs) for inputs, _ in cases]
    for name in cases[0][1]:
        ours, theirs = ([out[name] for out in outs] for outs in ([x for _, x in cases], found))
        wrong = rows = sum(map(len, ours))
        if [(x.shape, x.dtype) for x in ours] == [(x.shape, x.dtype) for x in theirs]:
            a, b = (torch.cat(parts).reshape(rows, -1).double() for parts in (ours, theirs))
            largest = a.nan_to_num(0, 0, 0).abs().max().item()
            slack = 1e-4 * max(largest, 1) if ours[0].is_floating_point() else 0
            wrong = int((~((a - b).abs() <= slack) & (a != b)).any(1).sum())
        # Rounding may tip one choice between two that are as good as equal.
        if wrong > (not ours[0].is_floating_point()):
            raise UsageError(
                f'the export is not written, because its "{name}" differs from the policy\'s for '
                f"{wrong} of {rows} observations; try the other format"
            )
