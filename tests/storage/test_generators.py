"""Accelerators are stand-ins, whose generators are the CPU's kind."""

import pytest
import torch

from canter._storage.generators import forked, random_state, seed_all, set_random_state
from canter._storage.tree import load_tree, save_tree


class Eager:
    """Like `torch.mps`: one device, which is always ready."""

    def __init__(self):
        self.generators = [torch.Generator()]

    def is_available(self):
        return True

    def device_count(self):
        return len(self.generators)

    def manual_seed(self, seed):
        self.generators[0].manual_seed(seed)

    def get_rng_state(self, index):
        return self.generators[index].get_state()

    def set_rng_state(self, state, index):
        self.generators[index].set_state(state)

    def draw(self):
        return [torch.rand((), generator=generator).item() for generator in self.generators]


class Lazy(Eager):
    """Like `torch.cuda` and `torch.xpu`: a seed waits for the first use."""

    def __init__(self):
        self.generators, self.started, self.seed = [torch.Generator(), torch.Generator()], False, 0

    def is_initialized(self):
        return self.started

    def init(self):
        if not self.started:
            self.started = True
            self.manual_seed_all(self.seed)

    def manual_seed_all(self, seed):
        self.seed = seed
        for generator in self.generators if self.started else ():
            generator.manual_seed(seed)

    def draw(self):
        self.init()
        return super().draw()


@pytest.fixture(params=["mps", "xpu", "cuda"])
def fresh(request, monkeypatch):
    """Makes the accelerator of a new process."""

    def make():
        device = Eager() if request.param == "mps" else Lazy()
        for name in dir(device):
            if not name.startswith("_") and callable(method := getattr(device, name)):
                monkeypatch.setattr(getattr(torch, request.param), name, method, raising=False)
        return device

    return make


def first_draws(device, seed):
    return [torch.rand((), generator=torch.Generator().manual_seed(seed)).item()] * len(
        device.generators
    )


def test_an_accelerators_generator_goes_on_in_another_process(fresh, tmp_path):
    device = fresh()
    seed_all(3)
    assert device.draw() == first_draws(device, 3)
    save_tree(random_state(), tmp_path / "f", "test")
    wanted = device.draw()
    device = fresh()
    seed_all(4)
    set_random_state(load_tree(tmp_path / "f", "test"))
    assert device.draw() == wanted


@pytest.mark.parametrize("draws", [False, True])
@pytest.mark.parametrize("seed", [None, 9])
def test_a_fork_leaves_the_generator_as_it_was(fresh, seed, draws):
    device = fresh()
    seed_all(3)
    with forked(seed):
        if draws:
            assert device.draw() == first_draws(device, seed or 3)
    assert getattr(device, "started", draws) == draws
    assert device.draw() == first_draws(device, 3)


def test_a_state_without_the_accelerator_gives_it_the_runs_seed(fresh):
    seed_all(3)
    state = {name: random_state()[name] for name in ("torch", "numpy", "python")} | {"cuda": []}
    device = fresh()
    seed_all(4)
    device.draw()
    set_random_state(state)
    assert device.draw() == first_draws(device, 3)
