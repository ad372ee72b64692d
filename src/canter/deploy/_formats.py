"""ONNX and `torch.export`. Each gives a file's bytes, and a function that runs those bytes."""

import contextlib
import io
import logging
import os
import warnings
from collections.abc import Callable, Iterable, Iterator
from inspect import Parameter, Signature
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn

from canter._errors import UsageError, require

Tensors: TypeAlias = dict[str, Tensor]
Exported: TypeAlias = tuple[bytes, Callable[[Tensors], Tensors]]


def as_pt2(module: nn.Module, example: Tensors, description: str) -> Exported:
    with _exporting("torch.export"):
        program, file = _traced(module, example), io.BytesIO()
        program.example_inputs = None  # they would be pickled
        torch.export.save(program, file, extra_files={"canter.json": description})
        loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    return file.getvalue(), lambda inputs: loaded(**inputs)


def as_onnx(module: nn.Module, example: Tensors, description: str) -> Exported:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    runtime, _ = require("onnxruntime", "onnx"), require("onnxscript", "onnx")
    names = list(module(**example))
    with _exporting("ONNX"):
        exported: Any = torch.onnx.export(
            _traced(module, example),
            input_names=list(example),
            output_names=names,
            dynamic_shapes=[{0: "batch"}] * len(example),
            verbose=False,
        )
        model = exported.model_proto
        for node in model.graph.node:
            del node.metadata_props[:]  # stack traces, with the paths of this machine
        model.metadata_props.add(key="canter.json", value=description)
        data = model.SerializeToString()
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = runtime.InferenceSession(data, options, providers=["CPUExecutionProvider"])

    def run(inputs: Tensors) -> Tensors:
        out = session.run(names, {name: x.numpy() for name, x in inputs.items()})
        return dict(zip(names, map(torch.from_numpy, out), strict=True))

    return data, run


FORMATS = {".onnx": as_onnx, ".pt2": as_pt2}


class _Named(nn.Module):
    """`module` with a signature that names its keywords, which a free batch dimension needs."""

    def __init__(self, module: nn.Module, names: Iterable[str]) -> None:
        super().__init__()
        self.policy = module

        def forward(**inputs: Tensor) -> Tensors:
            return self.policy(**inputs)

        parameters = [Parameter(name, Parameter.KEYWORD_ONLY) for name in names]
        forward.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def _traced(module: nn.Module, example: Tensors) -> Any:
    """The inputs are keywords: a program would take a dict's entries by their order."""
    # A named dimension is refused wherever Python compares two shapes of different lengths.
    shapes = {name: {0: torch.export.Dim.DYNAMIC} for name in example}
    program = torch.export.export(
        _Named(module, example), (), example, dynamic_shapes=shapes, strict=False
    )
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


@contextlib.contextmanager
def _exporting(kind: str) -> Iterator[None]:
    """The exporters say much that is of no use to a user, and fail with pages of text."""
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = next(iter(str(cause).strip().splitlines()), type(cause).__name__)
        raise UsageError(f"{kind} cannot hold this policy: {reason:.300}") from error
    finally:
        logging.disable(before)
