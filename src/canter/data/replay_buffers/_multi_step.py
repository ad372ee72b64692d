"""n-step returns."""

from collections.abc import Callable, Collection, Iterable

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import nn

from canter._errors import UsageError
from canter._keys import Leaves, Path, leaves, show
from canter._storage.raw import row_bytes, to_numpy
from canter.data._order import STEPS, is_recorded
from canter.data.replay_buffers._layout import Layout, flatten
from canter.data.replay_buffers._ring import Ring
from canter.data.replay_buffers._runs import EpisodeRule, terminated
from canter.data.replay_buffers._successors import Joints, Successors
from canter.data.replay_buffers.storages import positive

_FEW = 64  # rows: so many may be the newest steps of as many envs, or be made up


class MultiStep(nn.Module):
    """Turn steps into transitions of up to `n_steps` steps.

    The reward becomes the discounted sum over those steps, and all else under "next" comes from
    the last of them, flags included. A transition is shorter where its episode or the data ends,
    and stops for all agents at the step where one of them ends.
    The target is then `reward + gamma * nonterminal * V(next)`, with the added entries `gamma`
    (the discount to the power `steps_to_next_obs`) and `nonterminal`.

    Call it on a batch whose last dimension is time, or give it to a buffer as `multi_step=`,
    where transitions also reach from one write into the next.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.data import MultiStep
    >>> reward, done = torch.tensor([[1.0], [2.0], [4.0]]), torch.tensor([[False], [True], [False]])
    >>> out = MultiStep(gamma=0.5, n_steps=3)(TensorDict(
    ...     {"next": {"reward": reward, "done": done}}, batch_size=[3]))
    >>> out["next", "reward"].squeeze(-1), out["steps_to_next_obs"]
    (tensor([2., 2., 4.]), tensor([2, 1, 1]))
    """

    def __init__(self, gamma: float, n_steps: int) -> None:
        super().__init__()
        if not 0 <= gamma <= 1:
            raise UsageError(f"gamma must be between 0 and 1, not {gamma}")
        self.gamma = float(gamma)
        self.n_steps = positive("n_steps", n_steps)

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, n_steps={self.n_steps}"

    @torch.compiler.disable
    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not tensordict.ndim or not tensordict.numel():
            raise UsageError("MultiStep needs a batch with steps, whose last dimension is time")
        if "time" in tensordict.names[:-1]:
            raise UsageError(f"time must be the last dimension, but they are {tensordict.names}")
        flat = tensordict.reshape(-1)
        entries, count = flatten(flat), len(flat)
        fields = Layout.of(flat, entries, 1).fields
        rewards = reward_paths(fields)
        links = Successors(Ring(count, 1), fields, EpisodeRule(fields))
        before, after, ended, fresh = links.joints(entries, count)
        length = tensordict.shape[-1]
        ended[length - 1 :: length] = True
        stream = row_bytes(np.arange(count) // length)  # no link leaves its row of the batch
        links.extend(
            0, Joints(np.hstack([before, stream]), np.hstack([after, stream]), ended, fresh)
        )
        if self.n_steps > 1:
            # In order, a row's next step is the row after it, or is one row of each env later.
            gaps = links.gaps.array
            envs = 2 + np.bincount(gaps, minlength=3)[2:].argmax()
            strays = ~ended & (gaps != 1) & (gaps != envs)
            check_followed(int(strays.sum()), count, 1 if is_recorded(fields) else _FEW)
        window, steps = links.following(np.arange(count), self.n_steps)
        if ends := AgentEnds(fields):
            window, steps = ends.cut(window, steps, lambda p, at: entries[p][torch.from_numpy(at)])

        index = torch.from_numpy(window)
        out = flat.copy().set("next", flat.get("next")[index[:, -1]])
        windows = {path: entries[path][index] for path in rewards}
        for path, value in self._returns(leaves(out), windows, steps).items():
            out.set(path, value)
        out = out.reshape(tensordict.shape)
        out.names = tensordict.names
        return out

    def _returns(self, entries: Leaves, rewards: Leaves, real: np.ndarray) -> Leaves:
        """The entries to set, given those whose "next" is already that of each window's end.

        Each of `rewards` is [*batch, n_steps, ...], and `real` [*batch] counts each window's steps.
        """
        length = self.n_steps
        powers = self.gamma ** np.arange(length + 1)
        steps, short = np.arange(length)[:, None], (real.ravel() < length).nonzero()[0]
        repeats = torch.from_numpy((short * length + steps)[steps >= real.take(short)])  # flat
        out: Leaves = {}
        for path, window in rewards.items():
            device, entry = window.device, window.shape[real.ndim + 1 :]
            dtype = window.dtype if window.is_floating_point() else torch.get_default_dtype()
            discounts = torch.from_numpy(powers[:-1].reshape(-1, *[1] * len(entry)))
            terms = (window * discounts.to(device, dtype)).contiguous()
            # Not a discount of 0: the repeats past a window's end may hold infinities.
            terms.view(real.size * length, *entry).index_fill_(0, repeats.to(device), 0)
            out[path] = terms.sum(real.ndim)
            out[(*path[:-1], "original_reward")] = window.select(real.ndim, 0).clone()
        out[STEPS] = torch.from_numpy(real).to(device)
        out[("gamma",)] = torch.from_numpy(powers.take(real)).to(device, dtype)
        ended = terminated(entries, real.shape, device)
        if ended.numel() != real.size:  # one flag for each agent
            ended = ended.reshape(*real.shape, -1).all(-1)
        out[("nonterminal",)] = ~ended.reshape(real.shape)
        return out


class AgentEnds:
    """The end flags of groups under "next". It is false if there are none.

    A row has one `steps_to_next_obs`, so its window stops for all agents where one of them ends.
    Masking that agent's rewards instead would bootstrap a truncated one with the wrong discount.
    """

    def __init__(self, paths: Collection[Path]) -> None:
        self._paths = set(paths)
        self._flags = [
            path
            for path in paths
            if len(path) > 2
            and path[0] == "next"
            and path[-1] in ("done", "terminated", "truncated")
            and (path[-1] == "done" or (*path[:-1], "done") not in paths)
        ]

    def __bool__(self) -> bool:
        return bool(self._flags)

    def cut(
        self,
        window: np.ndarray,
        real: np.ndarray,
        read: Callable[[Path, np.ndarray], torch.Tensor],
    ) -> tuple[np.ndarray, np.ndarray]:
        """Shorten the windows [rows, n_steps], of which `real` [rows] counts the steps."""

        def nonzero(path: Path, slots: np.ndarray) -> np.ndarray:
            return to_numpy(read(path, slots)).reshape(*slots.shape, -1).astype(bool, copy=False)

        steps = np.arange(window.shape[1])
        for path in self._flags:
            done = nonzero(path, window)  # [rows, n_steps, agents]
            row, step, agent = np.unravel_index(np.flatnonzero(done), done.shape)
            early = step + 1 < real[row]
            if not early.any():
                continue
            row, step, agent = row[early], step[early], agent[early]
            # An agent that left earlier stops nothing, while it keeps its flag and earns nothing.
            absent = done[row, step + 1, agent]
            absent &= path[1:] in self._paths and nonzero(path[1:], window)[row, step, agent]
            if (reward := (*path[:-1], "reward")) in self._paths:
                paid = nonzero(reward, window)[row, step + 1]
                own = paid.shape[1] == done.shape[2]
                absent &= ~(paid[np.arange(len(row)), agent] if own else paid.any(1))
            real = real.copy()
            np.minimum.at(real, row[~absent], step[~absent] + 1)
            window = np.take_along_axis(window, np.minimum(steps, real[:, None] - 1), 1)
        return window, real


def check_followed(unfollowed: int, rows: int, allowed: int = _FEW) -> None:
    """Refuse data in which most rows have neither an end nor a following step."""
    if unfollowed > max(allowed, rows // 2):
        raise UsageError(
            f"{unfollowed} of {rows} rows are not followed by their next step, so there are no "
            "n-step returns: give each env's steps in order, before shuffling or adding noise to "
            "observations, with time as the last dimension. For very many envs, use a storage "
            "with ndim=2"
        )


def reward_paths(paths: Iterable[Path]) -> list[Path]:
    """The rewards to sum: each group under "next" may have one."""
    paths = list(paths)
    if STEPS in paths:
        raise UsageError(f"the data has {show(STEPS)}, so its rewards are already summed")
    rewards = [path for path in paths if path[:1] == ("next",) and path[-1] == "reward"]
    if not rewards:
        raise UsageError('n-step returns need ("next", "reward"), which the data lacks')
    return rewards
