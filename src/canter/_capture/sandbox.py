"""Runs a step for real, and then takes back all that it did to tensors and generators."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, UntypedStorage


class Sandbox:
    """Tell it of a tensor before that is written, and of a generator before it is drawn from."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}
        self._generators: dict[int, tuple[torch.Generator, Tensor]] = {}
        self._devices: dict[torch.device, Tensor] = {}

    def keep(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage._cdata not in self._storages:
            self._storages[storage._cdata] = storage, storage.clone()

    def keep_generators(
        self, generators: Iterable[torch.Generator], devices: Iterable[torch.device]
    ) -> None:
        """Those given, and the default ones of `devices`."""
        for generator in generators:
            if id(generator) not in self._generators:
                self._generators[id(generator)] = generator, generator.get_state()
        for device in devices:
            if device.type != "cpu" and device not in self._devices:
                self._devices[device] = torch.get_device_module(device).get_rng_state(device)

    def __enter__(self) -> Self:
        self.keep_generators([torch.default_generator], ())
        torch.rand(1, device="cpu")  # so that a step that seeds the generator always changes it
        return self

    def __exit__(self, *_: object) -> None:
        for storage, before in self._storages.values():
            if storage.nbytes() == before.nbytes():
                storage.copy_(before)
        for generator, state in reversed(self._generators.values()):
            generator.set_state(state)
        for device, state in self._devices.items():
            torch.get_device_module(device).set_rng_state(state, device)
