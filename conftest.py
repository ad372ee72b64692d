import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_start(request):
    """Every test has the same seed and one thread. An example must import all that it uses."""
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if isinstance(request.node, pytest.DoctestItem):
        request.node.dtest.globs.clear()
        request.node.dtest.globs["__name__"] = "__main__"
