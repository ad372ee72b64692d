"""Recurrent layers, whose state travels in the data."""

from collections.abc import Callable, Sequence
from contextlib import ContextDecorator
from typing import Any, ClassVar

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn
from torch.nn.functional import dropout, linear

from canter._capture import in_graph, require
from canter._capture.tracing import MODES
from canter._errors import UsageError
from canter._keys import MASK, SLICE_END, TRAJ_IDS, Key, align, as_key, as_keys, show
from canter._torchrl.keywords import ignores_tuning
from canter.data.specs.base import Device
from canter.modules._sampling import required
from canter.modules._sequences import is_slices, row_flags, sequence_order, sequence_starts

State = tuple[Tensor, ...]  # its first tensor is the layer's output
Cell = Callable[[Tensor, State], State]
_SHUFFLED = 'the rows along "time" are not consecutive steps'


class set_recurrent_mode(ContextDecorator):
    """While it is on, recurrent modules take the last batch dimension for time.

    Off, they take each row as one step, as they must while collecting. Where it is not set, it is
    on for a batch whose last dimension is named "time", as that of a rollout or a collector is,
    and for sampled slices.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.modules import GRUModule, set_recurrent_mode
    >>> gru = GRUModule(3, 8, in_key="observation", out_key="memory")
    >>> with set_recurrent_mode(True):
    ...     gru(TensorDict(observation=torch.ones(2, 5, 3), batch_size=[2, 5]))["memory"].shape
    torch.Size([2, 5, 8])
    """

    def __init__(self, mode: bool | str | None = True) -> None:
        if mode not in (True, False, None, "recurrent", "sequential"):
            raise ValueError(f"the recurrent mode is True or False, not {mode!r}")
        self.mode = None if mode is None else mode in (True, "recurrent")
        self._before: list[bool | None] = []

    def __enter__(self) -> None:
        self._before.append(MODES.recurrent)
        MODES.recurrent = self.mode

    def __exit__(self, *exception: object) -> None:
        MODES.recurrent = self._before.pop()


def lstm_cell(given: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    """One LSTM step with a forget gate (Gers et al. 2000). `given` is the input's part."""
    write, keep, new, read = (given + linear(state[0], weight, bias)).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return read.sigmoid() * cell.tanh(), cell


def gru_cell(given: Tensor, state: State, weight: Tensor, bias: Tensor | None) -> State:
    """One GRU step (Cho et al. 2014), which like torch's resets after the product."""
    x, h = given.chunk(3, -1), linear(state[0], weight, bias).chunk(3, -1)
    reset, keep = (x[0] + h[0]).sigmoid(), (x[1] + h[1]).sigmoid()
    new = (x[2] + reset * h[2]).tanh()
    return (new + keep * (state[0] - new),)


def scan(cell: Cell, inputs: Tensor, stored: State, starts: Tensor, real: Tensor | None) -> State:
    """The state after each step. All arguments are [sequences, time, ...].

    The first step, and each that `starts` marks, begins from its `stored` state. Steps that are
    not `real` leave the state as it is.
    """
    if inputs.shape[1] > 32 and not in_graph():
        # Side by side, the pieces take only as many steps as the longest of them.
        starts = starts.clone()
        starts[:, 0] = True
        first = starts.flatten().nonzero().flatten()
        piece = starts.flatten().cumsum(0) - 1
        age = torch.arange(len(piece), device=piece.device) - first[piece]
        longest = int(age.max()) + 1
        if longest < inputs.shape[1] and len(first) * longest <= 4 * len(piece):
            rows = first[:, None] + torch.arange(longest, device=first.device)
            rows = rows.clamp(max=len(piece) - 1)
            found = _steps(
                cell,
                inputs.flatten(0, 1)[rows],
                tuple(x.flatten(0, 1)[first, None] for x in stored),
                None,
                None if real is None else real.flatten()[rows],
            )
            return tuple(x[piece, age].unflatten(0, starts.shape) for x in found)
    return _steps(cell, inputs, stored, starts, real)


def _steps(
    cell: Cell, inputs: Tensor, stored: State, starts: Tensor | None, real: Tensor | None
) -> State:
    def choose(rows: Tensor, a: Sequence[Tensor], b: State) -> State:
        return tuple(x.where(align(rows, x), y) for x, y in zip(a, b, strict=True))

    state, states = tuple(x[:, 0] for x in stored), []
    for t, given in enumerate(inputs.unbind(1)):
        if t and starts is not None:
            state = choose(starts[:, t], [x[:, t] for x in stored], state)
        new = cell(given, state)
        state = new if real is None else choose(real[:, t], new, state)
        states.append(state)
    return tuple(torch.stack(column, 1) for column in zip(*states, strict=True))


class _Recurrent(TensorDictModuleBase):
    """The weights stay in torch's own module, so that they can be moved to and from it."""

    _kind: ClassVar[str]  # the attribute that holds that module
    _state_names: ClassVar[tuple[str, ...]]
    _cell: ClassVar[Any]

    def _set_up(
        self,
        rnn: nn.RNNBase,
        in_key: Key | None,
        in_keys: Sequence[Key] | None,
        out_key: Key | None,
        out_keys: Sequence[Key] | None,
        default_recurrent_mode: bool | None,
    ) -> None:
        if rnn.bidirectional or rnn.proj_size:
            raise ValueError("bidirectional and projected layers are not supported")
        if (in_key is None) == (in_keys is None) or (out_key is None) == (out_keys is None):
            raise TypeError("give either in_key or in_keys, and either out_key or out_keys")
        count = 1 + len(self._state_names)
        reads = as_keys([in_key, *self._state_names] if in_key else in_keys)
        if len(reads) == count:
            reads.append("is_init")
        writes = as_keys([out_key, *(("next", k) for k in reads[1:count])] if out_key else out_keys)
        if (len(reads), len(writes)) != (count + 1, count):
            raise ValueError(f"in_keys and out_keys each name a value and {count - 1} state(s)")
        setattr(self, self._kind, rnn)
        # torch.compile refuses any code that touches one of torch's recurrent modules.
        self._weights, self._dropout = rnn._parameters, rnn.dropout
        self._inputs, self._state_shape = rnn.input_size, (rnn.num_layers, rnn.hidden_size)
        self.in_keys, self.out_keys = [*reads, "done"], writes
        self._default_mode = bool(default_recurrent_mode)

    @property
    def recurrent_mode(self) -> bool:
        return self._default_mode if MODES.recurrent is None else MODES.recurrent

    def _takes_sequences(self, batch: TensorDictBase) -> bool:
        if self.recurrent_mode or MODES.recurrent is not None or not batch.ndim:
            return self.recurrent_mode
        return batch.names[-1] == "time" or is_slices(batch)

    def _starts(self, batch: TensorDictBase, device: torch.device) -> Tensor:
        order = sequence_order(batch, self.in_keys, self.recurrent_mode)
        if order is not None and batch.get(self.in_keys[1], None) is None:
            require(~order.shuffled, _refusal(self, f"{_SHUFFLED}, and have no stored state"))
        return sequence_starts(batch, self.in_keys, order, device)

    def make_tensordict_primer(self) -> Any:
        """A transform that does nothing: collectors and rollouts carry the state without one."""
        from canter.envs import Compose

        return Compose()

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        key, *state_keys, init_key, _ = self.in_keys
        x = required(tensordict, key)
        if x.ndim <= tensordict.ndim or x.shape[-1] != self._inputs:
            raise ValueError(f"{show(key)} has shape {list(x.shape)}, not [..., {self._inputs}]")
        shape = (*x.shape[:-1], *self._state_shape)
        stored = [tensordict.get(k, None) for k in state_keys]
        stored = [x.new_zeros(shape) if state is None else state for state in stored]
        for name, state in zip(state_keys, stored, strict=True):
            if state.shape != shape:
                raise ValueError(f"{show(name)} has shape {list(state.shape)}, not {list(shape)}")
        if self._takes_sequences(tensordict):
            out = self._sequences(x, stored, tensordict)
        else:
            # A slice's first step is marked too, but goes on from its state.
            if (fresh := row_flags(tensordict, init_key)) is not None and not is_slices(tensordict):
                stored = [state.masked_fill(align(fresh, state), 0) for state in stored]
            out = self._layers(x, stored, lambda cell, given, state: cell(given, state))
        for name, value in zip(self.out_keys, out, strict=True):
            tensordict.set(name, value)
        return tensordict

    def _sequences(self, x: Tensor, stored: list[Tensor], batch: TensorDictBase) -> list[Tensor]:
        if not batch.ndim:
            raise ValueError("the recurrent mode needs a batch whose last dimension is time")

        def rows(value: Tensor) -> Tensor:
            return value.reshape(-1, *value.shape[batch.ndim - 1 :])

        starts = rows(self._starts(batch, x.device))
        if (real := row_flags(batch, MASK)) is not None:  # NaN in padding would reach gradients
            x, *stored = (value.where(align(real, value), 0) for value in (x, *stored))
            real = rows(real)
            starts = starts & real
        out = self._layers(
            rows(x),
            [rows(state) for state in stored],
            lambda cell, given, state: scan(cell, given, state, starts, real),
        )
        return [value.reshape(batch.shape + value.shape[2:]) for value in out]

    def _layers(self, x: Tensor, stored: list[Tensor], run: Callable[..., State]) -> list[Tensor]:
        """The last layer's output, and then the states of all layers."""
        layers = []
        for layer in range(self._state_shape[0]):
            w_in, w_state, b_in, b_state = (
                self._weights.get(f"{name}_l{layer}")
                for name in ("weight_ih", "weight_hh", "bias_ih", "bias_hh")
            )
            assert w_in is not None
            if layer and self._dropout:
                x = dropout(x, self._dropout, self.training)
            cell = lambda given, state, w=w_state, b=b_state: self._cell(given, state, w, b)  # noqa: E731
            layers.append(run(cell, linear(x, w_in, b_in), tuple(s[..., layer, :] for s in stored)))
            x = layers[-1][0]
        return [x, *(torch.stack(column, -2) for column in zip(*layers, strict=True))]


def _refusal(module: _Recurrent, fault: str) -> UsageError:
    return UsageError(
        f"a network has a {type(module).__name__}, but {fault}: use set_recurrent_mode(True) "
        "for slices of consecutive steps, a sequence_length in Learner.fit, or "
        "set_recurrent_mode(False) to take each row as one step from its stored state"
    )


def check_order(module: _Recurrent, batch: TensorDictBase) -> None:
    """Where no mode is set, refuse a batch to learn from that does not show how its rows relate."""
    if MODES.recurrent is not None or module._default_mode or not batch.ndim:
        return
    if not module._takes_sequences(batch):
        raise _refusal(module, 'the last dimension of the batch is not named "time"')
    if (order := sequence_order(batch, module.in_keys, told=False)) is not None:
        require(~order.shuffled, _refusal(module, _SHUFFLED))  # indexing keeps the name "time"


def following(modules: Sequence[_Recurrent], batch: TensorDictBase) -> TensorDictBase:
    """What a network reads at the following step. Sequences start where the batch's do, too."""
    after = required(batch, "next")
    modules = [module for module in modules if module._takes_sequences(batch)]
    if not modules:
        return after
    after = after.copy().update(batch.select(MASK, TRAJ_IDS, SLICE_END, strict=False))
    device = next(x.device for x in after.values(True, True) if isinstance(x, Tensor))
    for module in modules:
        starts, own = module._starts(batch, device), row_flags(after, module.in_keys[-2])
        after.set(module.in_keys[-2], (starts if own is None else starts | own).unsqueeze(-1))
    return after


class LSTMModule(_Recurrent):
    """An LSTM. It reads its state, [..., layers, hidden], and writes the new one under "next".

    Collectors and rollouts pass that state on, and clear it when an episode starts. Under
    `set_recurrent_mode` a whole sequence is computed again, from the state that is stored at its
    first step and at each step where an episode or a slice starts. A missing state is zero.

    `in_keys` and `out_keys` name the states too. `lstm` is a `torch.nn.LSTM` to use.

    >>> from tensordict.nn import TensorDictSequential
    >>> from torch import nn
    >>> from canter.envs import GymEnv
    >>> from canter.modules import Actor, LSTMModule
    >>> lstm = LSTMModule(3, 8, in_key="observation", out_key="memory")
    >>> policy = TensorDictSequential(lstm, Actor(nn.Linear(8, 1), ["memory"]))
    >>> GymEnv("Pendulum-v1").rollout(5, policy)["recurrent_state_h"].shape
    torch.Size([5, 1, 8])
    """

    _kind, _state_names = "lstm", ("recurrent_state_h", "recurrent_state_c")
    _cell = staticmethod(lstm_cell)

    @ignores_tuning("LSTMModule")
    def __init__(
        self,
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0,
        *,
        in_key: Key | None = None,
        in_keys: Sequence[Key] | None = None,
        out_key: Key | None = None,
        out_keys: Sequence[Key] | None = None,
        device: Device = None,
        lstm: nn.LSTM | None = None,
        default_recurrent_mode: bool | None = None,
    ) -> None:
        super().__init__()
        rnn = _made(nn.LSTM, lstm, input_size, hidden_size, num_layers, bias, batch_first, dropout)
        self._set_up(rnn.to(device), in_key, in_keys, out_key, out_keys, default_recurrent_mode)


class GRUModule(_Recurrent):
    """A GRU. It works like `LSTMModule`, with the one state `"recurrent_state"`.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.modules import GRUModule
    >>> gru = GRUModule(3, 8, in_key="observation", out_key="memory")
    >>> gru(TensorDict(observation=torch.ones(3)))["next", "recurrent_state"].shape
    torch.Size([1, 8])
    """

    _kind, _state_names = "gru", ("recurrent_state",)
    _cell = staticmethod(gru_cell)

    @ignores_tuning("GRUModule")
    def __init__(
        self,
        input_size: int | None = None,
        hidden_size: int | None = None,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = True,
        dropout: float = 0,
        *,
        in_key: Key | None = None,
        in_keys: Sequence[Key] | None = None,
        out_key: Key | None = None,
        out_keys: Sequence[Key] | None = None,
        device: Device = None,
        gru: nn.GRU | None = None,
        default_recurrent_mode: bool | None = None,
    ) -> None:
        super().__init__()
        rnn = _made(nn.GRU, gru, input_size, hidden_size, num_layers, bias, batch_first, dropout)
        self._set_up(rnn.to(device), in_key, in_keys, out_key, out_keys, default_recurrent_mode)


def _made(kind: Any, given: object, *sizes: object) -> Any:
    if given is None and None not in sizes[:2] and sizes[4]:
        return kind(*sizes)
    if not sizes[4]:
        raise ValueError("batch_first must be True: time is the last batch dimension")
    if not isinstance(given, kind) or sizes[:2] != (None, None):
        raise TypeError(f"give either input_size and hidden_size, or a torch.nn.{kind.__name__}")
    return given


def state_specs(policy: nn.Module) -> dict[Key, tuple[int, int]]:
    """The key of each state that `policy` carries, with its last two sizes: layers and hidden."""
    return {
        as_key(key): module._state_shape
        for module in policy.modules()
        if isinstance(module, _Recurrent)
        for key in module.in_keys[1:-2]
    }
