import pytest
import torch


def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem) and item.name.startswith("canter.llm"):
            item.add_marker("llm")


@pytest.fixture(autouse=True)
def _fresh_start(request):
    """Every test has the same seed and one thread. An example must import all that it uses."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if isinstance(request.node, pytest.DoctestItem):
        request.node.dtest.globs.clear()
        request.node.dtest.globs["__name__"] = "__main__"


@pytest.fixture
def interpreted(monkeypatch):
    """Captured graphs run as traced, not compiled: all of capture but its slowest part.

    The list that it gives grows by one trace for each graph.
    """
    from canter._capture import compiler

    traces = []

    def interpret(trace):
        traces.append(trace)
        return lambda inputs: trace.module(*[x.detach() for x in inputs])

    monkeypatch.setattr(compiler, "compile_trace", interpret)
    return traces
