"""Two board games. They are stateless: a position is all in its TensorDict."""

import itertools

import torch
from tensordict import TensorDictBase
from torch import Tensor

from canter._capture import is_tracing
from canter._errors import SpecError
from canter._keys import unchecked
from canter.data import Binary, Bounded, Categorical, Composite
from canter.data.specs.base import Device
from canter.envs._frame import check_shape, check_whole
from canter.envs._layout import chosen
from canter.envs._masks import Mask
from canter.envs.base import EnvBase


class InARow(EnvBase):
    """Two players place stones in turn, until one has `length` in a line or the board is full.

    Cells are numbered row by row from the top left. Action `a` stands for the cells `a`,
    `a + actions`, `a + 2 actions` and so on, and fills the last of them that is empty.
    """

    batch_locked = False

    _lines: Tensor  # [cells, lines]: 1 where the line passes through the cell

    def __init__(
        self,
        num_envs: int | None,
        device: Device,
        board: tuple[int, int],
        length: int,
        actions: int,
    ) -> None:
        if num_envs is not None and num_envs < 1:
            raise ValueError(f"num_envs must be at least 1, got {num_envs}")
        super().__init__(device=device, batch_size=num_envs)
        self._board, self._length, self._actions = board, length, actions
        self.register_buffer("_lines", _lines_of(*board, length).to(device), persistent=False)
        self.observation_spec_unbatched = Composite(
            observation=Bounded(0, 1, (2, *board), dtype=torch.float32),
            player=Categorical(2),
            action_mask=Binary(actions, dtype=torch.bool),
        )
        self.action_spec_unbatched = Categorical(actions)
        self._action_masks = {("action",): Mask((("action_mask",),))}

    def _reset(self, tensordict: TensorDictBase | None, **kwargs: object) -> TensorDictBase:
        self._refuse_keywords(kwargs)
        size = tensordict.shape if tensordict is not None and tensordict.ndim else self.batch_size
        stones = self._lines.new_zeros(size.numel(), 2, len(self._lines))
        no = torch.zeros_like(stones[:, 0, 0], dtype=torch.bool)
        return unchecked(self._position(size, stones, no.long(), no), size, self.device)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        size, actions, cells = tensordict.shape, self._actions, len(self._lines)
        shapes = {"observation": (2, *self._board), "player": (), "action_mask": (actions,)}
        board, player, legal, action = (
            self._read(tensordict, name, shape) for name, shape in (shapes | {"action": ()}).items()
        )
        check_whole(action, torch.int64, ("action",))
        place = action.long().clamp(0, actions - 1).unsqueeze(-1)
        refused = (place[:, 0] != action) | ~legal.gather(1, place)[:, 0]
        if (rows := chosen(tensordict, "_step")) is not None:
            refused &= rows.reshape(-1).to(refused.device)
        if not is_tracing() and refused.any():  # only a search traces it, with legal actions
            row = int(refused.nonzero()[0])
            options = legal[row].nonzero()[:, 0].tolist()
            raise SpecError(
                f"action {int(action[row])} is illegal{f' in game {row}' if size else ''}: "
                + (f"the legal ones are {options}" if options else "that game is over")
            )
        own, other = board.reshape(-1, 2, cells).float().unbind(1)
        filled = (own + other).view(-1, cells // actions, actions).sum(1).gather(1, place).long()
        own = own.scatter(1, (cells - actions * (filled + 1)).clamp(min=0) + place, 1.0)
        won = (own @ self._lines).amax(1) == self._length
        entries = self._position(size, torch.stack([other, own], 1), 1 - player, won)
        entries["reward"] = won.float().view(*size, 1)
        return unchecked(entries, size, self.device)

    def _read(self, tensordict: TensorDictBase, name: str, shape: tuple[int, ...]) -> Tensor:
        if (value := tensordict.get(name, None)) is None:
            raise SpecError(f'the step has no "{name}": start from what reset returns')
        check_shape(value, tensordict.shape + shape, (name,))
        return value.reshape(-1, *shape).to(self._lines.device)

    def _position(
        self, size: torch.Size, stones: Tensor, player: Tensor, won: Tensor
    ) -> dict[str, Tensor]:
        legal = stones[:, 0, : self._actions] + stones[:, 1, : self._actions] + won[:, None] == 0
        done = ~legal.any(1).view(*size, 1)
        return {
            "observation": stones.view(*size, 2, *self._board),
            "player": player.view(size),
            "action_mask": legal.view(*size, self._actions),
            "done": done,
            "terminated": done.clone(),
            "truncated": torch.zeros_like(done),
        }

    def _play_out(self, board: Tensor, gamma: float) -> Tensor:
        """For each unfinished position, the return of the player to move in one random game."""
        from canter.envs.native._playouts import play_out

        stones = board.reshape(len(board), 2, -1).bool().numpy(force=True)
        noise = torch.rand(len(board), len(self._lines), dtype=torch.float64).numpy()
        lines = self._lines.to(torch.int8).numpy(force=True)
        return torch.from_numpy(play_out(stones, noise, lines, self._length, self._actions, gamma))

    def _set_seed(self, seed: int) -> None:
        """Nothing is left to chance."""

    @property
    def _restored(self) -> bool:
        return True


def _lines_of(height: int, width: int, length: int) -> Tensor:
    found = []
    directions = (0, 1), (1, 0), (1, 1), (1, -1)
    for row, column, (down, right) in itertools.product(range(height), range(width), directions):
        cells = [(row + down * i, column + right * i) for i in range(length)]
        if all(r < height and 0 <= c < width for r, c in cells):
            found.append([r * width + c for r, c in cells])
    return torch.zeros(height * width, len(found)).scatter_(0, torch.tensor(found).T, 1.0)


class TicTacToe(InARow):
    """`num_envs` games of tic-tac-toe. An action is a cell, from 0 at the top left to 8.

    `"observation"` has two planes: the stones of the `"player"` to move, then the other's.
    `"action_mask"` marks the legal moves. The reward is the mover's: 1 for a winning move.

    >>> import torch
    >>> from canter.envs.native import TicTacToe
    >>> game, moves = TicTacToe(), iter([0, 3, 1, 4, 2])
    >>> played = game.rollout(9, lambda td: td.set("action", torch.tensor(next(moves))))
    >>> played["player"], played["next", "reward"].flatten()
    (tensor([0, 1, 0, 1, 0]), tensor([0., 0., 0., 0., 1.]))
    """

    def __init__(self, num_envs: int | None = None, *, device: Device = None) -> None:
        super().__init__(num_envs, device, (3, 3), length=3, actions=9)


class ConnectFour(InARow):
    """`num_envs` games of Connect Four. An action is a column, and row 0 is the top one.

    The keys are those of `TicTacToe`.

    >>> from canter.envs.native import ConnectFour
    >>> ConnectFour(16).rollout(5)["observation"].shape
    torch.Size([16, 5, 2, 6, 7])
    """

    def __init__(self, num_envs: int | None = None, *, device: Device = None) -> None:
        super().__init__(num_envs, device, (6, 7), length=4, actions=7)
