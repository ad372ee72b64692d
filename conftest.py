import gc
import os
import random
import secrets

import hypothesis
import numpy as np
import pytest
import torch

SEED = int(os.environ.get("CANTER_TEST_SEED", 0))  # another shows whether a test passes by luck

hypothesis.settings.register_profile(
    "untimed",
    deadline=None,
    derandomize=True,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("untimed")


def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, pytest.DoctestItem) and item.name.startswith(
            ("canter._llm", "canter.trainers._named")
        ):
            item.add_marker("llm")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks through all that has been imported


def restart():
    """One thread, and the same random numbers, also for envs that nobody has seeded."""
    torch.set_num_threads(1)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(SEED)
    secrets.randbits = np.random.bit_generator.randbits = random.Random(SEED).getrandbits


@pytest.hookimpl(tryfirst=True)
def pytest_fixture_setup(fixturedef):
    """A shared fixture must not depend on the test that happened to run before it."""
    if fixturedef.scope != "function":
        restart()


@pytest.fixture(autouse=True)
def _fresh_start(request):
    """Every test starts alike. An example must import all that it uses."""
    restart()
    if isinstance(request.node, pytest.DoctestItem):
        request.node.dtest.globs.clear()
        request.node.dtest.globs["__name__"] = "__main__"


@pytest.fixture
def compiled(monkeypatch):
    """A list that grows by one trace for each graph that is compiled."""
    from canter._capture import program

    traces, compile_trace = [], program.compile_trace

    def counted(trace, arguments):
        traces.append(trace)
        return compile_trace(trace, arguments)

    monkeypatch.setattr(program, "compile_trace", counted)
    return traces
