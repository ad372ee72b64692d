"""Transforms of collected steps, for a replay buffer or a collector's `postproc`."""

from collections.abc import Sequence

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor

from canter._capture.tracing import MODES
from canter._errors import UsageError
from canter._keys import TRAJ_IDS, Key, align, as_key, as_keys, as_path, show, sibling
from canter.envs._core import derive_seed
from canter.envs._layout import FLAGS, any_row
from canter.envs.transforms.base import Keys, Transform


class _Stored(Transform):
    def _attach(self) -> None:
        raise UsageError(
            f"{type(self).__name__} works on collected steps: give it to a replay buffer, "
            "or to a collector as postproc"
        )

    def _entry(self, tensordict: TensorDictBase, key: Key) -> Tensor:
        if (value := tensordict.get(key, None)) is None:
            raise KeyError(f"{type(self).__name__} needs {show(key)}, which the batch lacks")
        return value


class DoneTransform(_Stored):
    """Copies the flags under `"next"` into the group of `reward_key`, one for each agent.

    >>> from canter.envs import DoneTransform, VmasEnv
    >>> steps = VmasEnv("balance", num_envs=2).rollout(5)
    >>> DoneTransform(reward_key=("agents", "reward"))(steps)["next", "agents", "done"].shape
    torch.Size([2, 5, 3, 1])
    """

    def __init__(self, *, reward_key: Key, done_keys: Keys = None) -> None:
        super().__init__()
        self.reward_key = as_key(reward_key)
        self.done_keys = as_keys([*FLAGS] if done_keys is None else done_keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        reward = self._entry(tensordict, ("next", self.reward_key))
        own = {key: sibling(self.reward_key, as_path(key)[-1]) for key in self.done_keys}
        for key, target in own.items():
            if target not in own:  # or the agents have a flag of their own
                flag = self._entry(tensordict, ("next", key))
                tensordict.set(("next", target), align(flag, reward).expand_as(reward).clone())
        return tensordict


class Reward2GoTransform(_Stored):
    """Writes the discounted sum of the rewards from each step to the end of its episode.

    In a buffer it does so as steps are written, and as `inv` anywhere. Time is the last batch
    dimension. An episode that the batch does not finish is refused, since its sum is unknown.
    Without `out_keys` the sums replace the rewards.

    >>> import torch
    >>> from tensordict import TensorDict
    >>> from canter.envs import Reward2GoTransform
    >>> after = {"reward": torch.ones(3, 1), "done": torch.tensor([[False], [False], [True]])}
    >>> steps = TensorDict(next=after, batch_size=[3])
    >>> Reward2GoTransform(0.5, out_keys=["sum"]).inv(steps)["sum"].T
    tensor([[1.7500, 1.5000, 1.0000]])
    """

    _has_inverse = True

    def __init__(
        self,
        gamma: float | Tensor = 1.0,
        in_keys: Keys = None,
        out_keys: Keys = None,
        done_key: Key = "done",
    ) -> None:
        super().__init__([("next", "reward")] if in_keys is None else in_keys, out_keys)
        if not 0 <= gamma <= 1:
            raise UsageError(f"gamma must be from 0 to 1, got {gamma}")
        self.gamma, self.done_key = float(gamma), as_key(done_key)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        return tensordict

    def _inv_call(self, tensordict: TensorDictBase) -> TensorDictBase:
        time = tensordict.ndim - 1
        done = any_row([self._entry(tensordict, ("next", self.done_key))], tensordict.ndim)
        unfinished = time < 0 or not done[..., -1].all()
        if not unfinished and (ids := tensordict.get(TRAJ_IDS, None)) is not None:
            ids = ids.reshape(done.shape)
            unfinished = bool(((ids != ids.roll(-1, -1)) & ~done).any())
        if unfinished:
            raise UsageError(
                "Reward2GoTransform needs whole episodes along the last batch dimension; "
                "a collector's set_truncated=True ends the open ones with the batch"
            )
        for source, target in zip(self.in_keys, self.out_keys, strict=True):
            reward = self._entry(tensordict, source)
            total, reach = reward * 1.0, 1
            factor = align(~done, reward) * torch.full_like(total, self.gamma)
            while reach < reward.shape[time]:  # each pass doubles the steps that are summed
                total = total + factor * total.roll(-reach, time)
                factor, reach = factor * factor.roll(-reach, time), 2 * reach
            tensordict.set(target, total)
        return tensordict


class RandomCropTensorDict(_Stored):
    """Keeps `sub_seq_len` consecutive steps of each sequence, from a place of its own.

    With `mask_key`, only from before its padding. The places come from a generator that is seeded
    from torch's, and saved with a buffer.

    >>> from canter.envs import GymEnv, RandomCropTensorDict
    >>> RandomCropTensorDict(3)(GymEnv("Pendulum-v1").rollout(10)).shape
    torch.Size([3])
    """

    stream: Tensor  # a seed, and the number of calls since

    def __init__(self, sub_seq_len: int, sample_dim: int = -1, mask_key: Key | None = None) -> None:
        super().__init__()
        if sub_seq_len < 1:
            raise ValueError(f"sub_seq_len must be at least 1, got {sub_seq_len}")
        self.sub_seq_len, self.sample_dim, self.mask_key = sub_seq_len, sample_dim, mask_key
        self.register_buffer("stream", torch.tensor([int(torch.randint(2**31, ())), 0]))

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        shape = tensordict.shape
        if not -len(shape) <= self.sample_dim < len(shape):
            raise UsageError(f"a batch of shape {list(shape)} has no dimension {self.sample_dim}")
        time = self.sample_dim % len(shape)
        real = torch.ones(shape, dtype=torch.bool)
        if self.mask_key is not None:
            real = self._entry(tensordict, self.mask_key).reshape(shape).cpu()
        spare = real.sum(time, keepdim=True) - self.sub_seq_len
        if (spare < 0).any():
            shortest = int(spare.min()) + self.sub_seq_len
            raise UsageError(f"cannot crop {self.sub_seq_len} steps from a sequence of {shortest}")
        generator = torch.Generator().manual_seed(derive_seed(*self.stream.tolist()))
        self.stream[1] += 1
        first = (torch.rand(spare.shape, generator=generator).double() * (spare + 1)).long()
        sizes = (*shape[:time], self.sub_seq_len, *shape[time + 1 :])
        index = [*torch.meshgrid(*map(torch.arange, sizes), indexing="ij")]
        index[time] = index[time] + first
        out = tensordict[tuple(index)]
        out.names = tensordict.names if any(tensordict.names) else None
        return out


class BurnInTransform(_Stored):
    """Drops the first `burn_in` steps of each sequence, after `modules` have run over them.

    The first step that is left then has the recurrent state of the present weights, and not the
    stored one (Kapturowski et al. 2019). `out_keys` are the states, by default all of them.

    >>> from canter.envs import BurnInTransform, GymEnv
    >>> from canter.modules import GRUModule
    >>> gru = GRUModule(3, 8, in_key="observation", out_key="memory")
    >>> BurnInTransform(gru, 4)(GymEnv("Pendulum-v1").rollout(10))["recurrent_state"].shape
    torch.Size([6, 1, 8])
    """

    _reads_weights = True  # so a buffer may not run it ahead of time

    def __init__(
        self,
        modules: TensorDictModuleBase | Sequence[TensorDictModuleBase],
        burn_in: int,
        out_keys: Keys = None,
    ) -> None:
        super().__init__()
        if burn_in < 0:
            raise ValueError(f"burn_in must be at least 0, got {burn_in}")
        # In a list, so that their weights are not saved with a buffer.
        self._networks = [modules] if isinstance(modules, TensorDictModuleBase) else list(modules)
        written = (as_path(key) for module in self._networks for key in module.out_keys)
        states = [as_key(path[1:]) for path in written if path[0] == "next"]
        self.burn_in, self.out_keys = burn_in, states if out_keys is None else as_keys(out_keys)

    def forward(self, tensordict: TensorDictBase) -> TensorDictBase:
        if not self.burn_in:
            return tensordict
        if not tensordict.ndim or tensordict.shape[-1] <= self.burn_in:
            raise UsageError(f"burn_in={self.burn_in} leaves nothing of {list(tensordict.shape)}")
        if tensordict.ndim == 1 and tensordict.get(("collector", "slice_end"), None) is not None:
            raise UsageError('BurnInTransform needs slices with output_layout="batch_time"')
        early, out = tensordict[..., : self.burn_in].copy(), tensordict[..., self.burn_in :].copy()
        before, MODES.recurrent = MODES.recurrent, True
        try:
            with torch.no_grad():
                for module in self._networks:
                    early = module(early)
        finally:
            MODES.recurrent = before
        time, last = out.ndim - 1, early[..., -1]
        ends = [last.get(("next", "done"), None), out[..., 0].get("is_init", None)]
        ends = [flag for flag in ends if flag is not None]
        for key in self.out_keys:
            state = self._entry(last, ("next", key))
            if (stored := out.get(key, None)) is None:
                # Zeros that follow a state would mark a reset, so they wait for a real one.
                each = state.unsqueeze(time).expand(*out.shape, *state.shape[time:])
                stored = each.where(align(_in_first_episode(tensordict, self.burn_in), each), 0)
            if ends:
                state = state.where(~align(any_row(ends, time), state), stored.select(time, 0))
            out.set(key, stored.select_scatter(state, time, 0))
        return out


def _in_first_episode(steps: TensorDictBase, skipped: int) -> Tensor:
    """For each step after the `skipped` ones, whether no episode has begun since those."""
    starts = torch.zeros(steps.shape, dtype=torch.bool, device=steps.device)
    for key, shift in ((("next", "done"), 1), ("is_init", 0)):
        if (flag := steps.get(key, None)) is not None:
            starts = starts.to(flag.device) | any_row([flag], steps.ndim).roll(shift, -1)
    if (ids := steps.get(TRAJ_IDS, None)) is not None:
        ids = ids.reshape(steps.shape)
        starts = starts.to(ids.device) | (ids != ids.roll(1, -1))
    return starts[..., skipped:].cumsum(-1) == 0
