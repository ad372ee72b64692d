"""Specs for choices among a few options."""

from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from canter._devices import widest_float
from canter.data.specs.base import Device, Shape, TensorSpec, as_size, combinations


class Choice(TensorSpec):
    """One of `n` options, of which `mask` may rule some out."""

    _per_element = ("mask",)
    _fields = ("n",)

    def __init__(
        self, n: int, shape: Shape | None, device: Device, dtype: torch.dtype, mask: Tensor | None
    ) -> None:
        if int(n) < 1:
            raise ValueError(f"n must be at least 1, got {n}")
        super().__init__(shape, device, dtype)
        self.n = int(n)
        self.update_mask(mask)

    @property
    def space(self) -> Self:
        """The spec itself, for scripts that read `spec.space.n`."""
        return self

    @property
    def _choices_shape(self) -> torch.Size:
        return self.shape[: self.ndim - self._event_dims]

    def _counts(self, lead: int) -> list[int]:
        """The number of options of each choice that lies behind `lead` dimensions."""
        return [self.n] * self._choices_shape[lead:].numel()

    def update_mask(self, mask: Tensor | None) -> None:
        """Allow only the options where `mask`, with `n` as its last size, is true."""
        self.mask = None if mask is None else self._fit(mask)

    def _fit(self, mask: Tensor) -> Tensor:
        shape = self._choices_shape
        if mask.shape[-1:] != (self.n,):
            raise ValueError(f"a mask for {self} must end in {self.n}, not {list(mask.shape)}")
        if shape[-1:] == (1,) and mask.shape[:-1] == shape[:-1]:
            mask = mask.unsqueeze(-2)
        return mask.bool().expand(*shape, self.n)

    def rand(self, shape: Shape = ()) -> Tensor:
        return self._rand(as_size(shape), self.mask)

    def _rand(self, shape: torch.Size, mask: Tensor | None) -> Tensor:
        size = shape + self._choices_shape
        if mask is None:
            return self._from_index(torch.randint(self.n, size, device=self.device))
        # A row with no legal option, as at the end of a game, gets option 0.
        scores = torch.rand((*size, self.n), device=self.device).where(mask, -1)
        return self._from_index(scores.argmax(-1))

    def enumerate(self, use_mask: bool = False) -> Tensor:
        """Each option, in every element at once."""
        options = combinations([self.n])[:, 0].to(self.device)
        if use_mask and self.mask is not None:
            masks = self.mask.reshape(-1, self.n)
            if (masks != masks[0]).any():
                raise ValueError("the elements have different legal options: index the spec first")
            options = options[masks[0]]
        shape = self._choices_shape
        return self._from_index(options.reshape(-1, *[1] * len(shape)).repeat(1, *shape))

    def project(self, val: Tensor) -> Tensor:
        index = self._to_index(val).clamp(0, self.n - 1)
        if self.mask is not None:
            distance = (torch.arange(self.n, device=val.device) - index.unsqueeze(-1)).abs()
            index = distance.where(self.mask, self.n).argmin(-1)
        return self._from_index(index)

    def _holds(self, val: Tensor) -> Tensor:
        return self.project(val) == val

    def _from_index(self, index: Tensor) -> Tensor:
        return index.to(self.dtype)

    def _to_index(self, val: Tensor) -> Tensor:
        return val.long()


CategoricalBox = Choice  # a spec is its own `space`


class Categorical(Choice):
    """A whole number from 0 to `n - 1`.

    >>> import torch
    >>> from canter.data import Categorical
    >>> Categorical(3, mask=torch.tensor([False, False, True])).rand()
    tensor(2)
    """

    def __init__(
        self,
        n: int,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.int64,
        mask: Tensor | None = None,
    ) -> None:
        super().__init__(n, shape, device, dtype, mask)


class OneHot(Choice):
    """One of `n` options, as a vector that has a single 1.

    >>> from canter.data import OneHot
    >>> OneHot(3).encode(1)
    tensor([False,  True, False])
    """

    _event_dims = 1

    def __init__(
        self,
        n: int,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.bool,
        mask: Tensor | None = None,
    ) -> None:
        super().__init__(n, _ending_in(int(n), shape), device, dtype, mask)

    def encode(self, val: object) -> Tensor:
        return self._from_index(torch.as_tensor(val, device=self.device).long())

    def _from_index(self, index: Tensor) -> Tensor:
        return one_hot(index, self.n).to(self.dtype)

    def _to_index(self, val: Tensor) -> Tensor:
        return val.float().argmax(-1)


class Choices(TensorSpec):
    """Several choices at once, each with its own options, of which `mask` may rule some out."""

    mask: Tensor | None = None  # [*choices, most options]

    def _counts(self, lead: int) -> list[int]:
        """The number of options of each choice that lies behind `lead` dimensions."""
        raise NotImplementedError

    def update_mask(self, mask: Tensor | None) -> None:
        """Allow only the options where `mask` is true. It lists those of each choice in turn."""
        self.mask = None if mask is None else self._fit(mask)

    def _fit(self, mask: Tensor) -> Tensor:
        lead = mask.ndim - 1
        counts = self._counts(lead)
        if mask.shape != (*self.shape[:lead], sum(counts)):
            raise ValueError(f"a mask of shape {list(mask.shape)} does not fit {self}")
        exists, place = (x.to(mask.device) for x in option_table(counts))
        table = legal_options(mask.bool(), exists, place)
        return table if self._event_dims else table.reshape(*self.shape, -1)

    def rand(self, shape: Shape = ()) -> Tensor:
        return self._rand(as_size(shape), self.mask)

    def _rand(self, shape: torch.Size, mask: Tensor | None) -> Tensor:
        if mask is None:
            return self._rand_unmasked(shape)
        scores = torch.rand(shape + mask.shape, device=self.device).where(mask, -1)
        return self._from_index(scores.argmax(-1))

    def _rand_unmasked(self, shape: torch.Size) -> Tensor:
        raise NotImplementedError

    def enumerate(self, use_mask: bool = False) -> Tensor:
        """Each combination of the choices along the last dimension, in every row at once."""
        lead = self.shape[:-1]
        counts = self._counts(len(lead))
        index = combinations(counts).to(self.device)
        index = index.reshape(-1, *[1] * len(lead), len(counts)).repeat(1, *lead, 1)
        values = self._from_index(index).reshape(-1, *self.shape)
        spec = self if use_mask else self.clone()
        spec.mask = self.mask if use_mask else None
        legal = spec._holds(values).reshape(len(values), lead.numel(), -1).all(-1)
        if (legal != legal[:, :1]).any():
            raise ValueError("the rows have different legal options: index the spec first")
        return values[legal[:, 0]]

    def project(self, val: Tensor) -> Tensor:
        index = self._to_index(val)
        if self.mask is not None:
            most = self.mask.shape[-1]
            distance = (torch.arange(most, device=val.device) - index.unsqueeze(-1)).abs()
            index = distance.where(self.mask, most).argmin(-1)
        return self._from_index(index)

    def _holds(self, val: Tensor) -> Tensor:
        return self.project(val) == val

    def _from_index(self, index: Tensor) -> Tensor:
        return index.to(self.dtype)

    def _to_index(self, val: Tensor) -> Tensor:
        raise NotImplementedError


def option_table(counts: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Which cells of [choices, most options] are options, and each cell's place in a flat mask."""
    exists = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    return exists, exists.flatten().cumsum(0) - 1


def legal_options(mask: Tensor, exists: Tensor, place: Tensor) -> Tensor:
    """A flat mask as a table. A choice with no legal option, as at the end of a game, has all."""
    legal = mask.index_select(-1, place).unflatten(-1, exists.shape) & exists
    return legal | (exists & ~legal.any(-1, keepdim=True))


class Binary(Choices):
    """`n` independent switches, each 0 or 1.

    >>> import torch
    >>> from canter.data import Binary
    >>> Binary(3).is_in(torch.tensor([1, 0, 1], dtype=torch.int8))
    True
    """

    _per_element = ("mask",)

    def __init__(
        self,
        n: int | None = None,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.int8,
    ) -> None:
        if n is None and shape is None:
            raise ValueError("Binary needs n or a shape")
        super().__init__(shape if n is None else _ending_in(n, shape), device, dtype)

    @property
    def n(self) -> int:
        return self.shape[-1] if self.shape else 1

    def _counts(self, lead: int) -> list[int]:
        return [2] * self.shape[lead:].numel()

    def _rand_unmasked(self, shape: torch.Size) -> Tensor:
        return torch.randint(2, shape + self.shape, device=self.device).to(self.dtype)

    def _to_index(self, val: Tensor) -> Tensor:
        return (val > 0.5).long()


class MultiCategorical(Choices):
    """Several choices at once: entry `i` is a whole number from 0 to `nvec[i] - 1`.

    >>> import torch
    >>> from canter.data import MultiCategorical
    >>> MultiCategorical([2, 5]).project(torch.tensor([4, 4]))
    tensor([1, 4])
    """

    _per_element = ("nvec", "mask")
    _fields = ("nvec",)

    def __init__(
        self,
        nvec: Sequence[int] | Tensor | np.ndarray,
        shape: Shape | None = None,
        device: Device = None,
        dtype: torch.dtype = torch.int64,
    ) -> None:
        counts = torch.atleast_1d(torch.as_tensor(nvec, dtype=torch.int64))
        if (counts < 1).any():
            raise ValueError(f"every entry of nvec must be at least 1, got {counts.tolist()}")
        size = counts.shape if shape is None else _ending_in(counts.shape[-1], shape)
        super().__init__(size, device, dtype)
        self.nvec = counts.expand(self.shape).clone().to(self.device)

    def _counts(self, lead: int) -> list[int]:
        return self.nvec[(0,) * lead].flatten().tolist()

    def _rand_unmasked(self, shape: torch.Size) -> Tensor:
        unit = torch.rand(shape + self.shape, dtype=widest_float(self.device), device=self.device)
        return (unit * self.nvec).to(torch.int64).to(self.dtype)

    def _to_index(self, val: Tensor) -> Tensor:
        return val.long().clamp(min=0).minimum(self.nvec - 1)


class MultiOneHot(Choices):
    """Several choices at once, as one-hot vectors joined end to end."""

    _event_dims = 1
    _fields = ("nvec",)

    def __init__(
        self, nvec: Sequence[int], device: Device = None, dtype: torch.dtype = torch.bool
    ) -> None:
        self.nvec = [int(n) for n in nvec]
        super().__init__(sum(self.nvec), device, dtype)

    def _map(self, reshape: Callable[[Tensor], Tensor]) -> Self:
        out = super()._map(reshape)
        if self.mask is not None:  # its last two dimensions stand for the spec's last
            rows = torch.arange(self.shape[:-1].numel()).reshape(*self.shape[:-1], 1)
            out.mask = self.mask.reshape(-1, *self.mask.shape[-2:])[
                reshape(rows.expand(self.shape))[..., 0]
            ]
        return out

    def _counts(self, lead: int) -> list[int]:
        return self.nvec

    def _rand_unmasked(self, shape: torch.Size) -> Tensor:
        return self._from_index(self._to_index(torch.rand(shape + self.shape, device=self.device)))

    def _from_index(self, index: Tensor) -> Tensor:
        parts = zip(index.unbind(-1), self.nvec, strict=True)
        return torch.cat([one_hot(part, n) for part, n in parts], -1).to(self.dtype)

    def _to_index(self, val: Tensor) -> Tensor:
        return torch.stack([part.argmax(-1) for part in val.float().split(self.nvec, -1)], -1)


def _ending_in(n: int, shape: Shape | None) -> torch.Size:
    size = as_size(n if shape is None else shape)
    if size[-1:] != (n,):
        raise ValueError(f"the shape must end in {n}, got {list(size)}")
    return size
