"""Random sequences of operations, against a buffer made of plain lists."""

import tempfile
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from data.replay_buffers.steps import STORAGES, make
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from tensordict import TensorDict

import canter.data as cd


@dataclass
class Row:
    code: int  # never repeated
    slot: int
    episode: int
    before: list[int]  # a stack of three frames
    after: list[int]
    priority: float


class Machine(RuleBasedStateMachine):
    @initialize(
        storage=st.sampled_from(list(STORAGES)),
        sampler=st.sampled_from(["uniform", "prioritized", "slices", "prioritized slices"]),
        num_envs=st.integers(1, 3),
        steps=st.integers(1, 12),
        strict=st.booleans(),
        compact=st.booleans(),
        n_steps=st.integers(1, 3),
    )
    def start(self, storage, sampler, num_envs, steps, strict, compact, n_steps):
        self.num_envs = num_envs if storage in ("tensor", "memmap") else 1
        self.steps, self.strict, self.n_steps = steps, strict, n_steps
        self.slicing, self.weighted = "slices" in sampler, "prioritized" in sampler
        size = steps * self.num_envs
        cut = {"num_slices": 1000, "strict_length": strict, "pad_output": True}
        samplers = {
            "uniform": cd.RandomSampler,
            "prioritized": lambda: cd.PrioritizedSampler(size, 1, 1, eps=0),
            "slices": lambda: cd.SliceSampler(**cut),
            "prioritized slices": lambda: cd.PrioritizedSliceSampler(size, 1, 1, eps=0, **cut),
        }
        self.new = lambda: make(
            size,
            storage,
            samplers[sampler](),
            ndim=1 if self.num_envs == 1 else 2,
            multi_step=cd.MultiStep(1.0, n_steps) if n_steps > 1 else None,
            compact=compact,
            frame_stacks={"frames": 3} if compact else None,
        )
        self.buffer, self.held, self.code = self.new(), None, 0
        self.stacks = [None] * self.num_envs  # None between episodes
        self.forget()

    def forget(self):
        self.rows, self.time, self.largest = [[] for _ in range(self.num_envs)], 0, 1.0

    def step(self, env, time, done):
        self.code += 1
        episode, before = self.stacks[env] or (self.code, [-self.code] * 3)
        after = [*before[1:], self.code]
        self.stacks[env] = None if done else (episode, after)
        slot = time % self.steps * self.num_envs + env
        return Row(self.code, slot, episode, before, after, self.largest)

    def batch(self, ends):
        dones = [[end >> env & 1 == 1 for end in ends] for env in range(self.num_envs)]
        rows = [
            [self.step(env, self.time + t, done) for t, done in enumerate(flags)]
            for env, flags in enumerate(dones)
        ]

        def column(name):
            return torch.tensor([[getattr(row, name) for row in env] for env in rows])

        outcome = {
            "frames": column("after"),
            "reward": column("code")[..., None].double(),
            "done": torch.tensor(dones)[..., None],
        }
        data = {"code": column("code"), "episode": column("episode"), "frames": column("before")}
        data = TensorDict(data | {"next": outcome}, [self.num_envs, len(ends)])
        return rows, data if self.num_envs > 1 else data[0]

    ends = st.lists(st.sampled_from([0, 0, 0, 0, 0, 1, 2, 5, 7]), min_size=1, max_size=15)

    @rule(ends=ends, one_by_one=st.booleans())
    def write(self, ends, one_by_one):
        rows, data = self.batch(ends)
        if one_by_one:
            for step in data.unbind(-1):
                self.buffer.add(step)
        else:
            index = self.buffer.extend(data)
            assert index.flatten().tolist() == [row.slot for env in rows for row in env]
        self.rows = [(old + new)[-self.steps :] for old, new in zip(self.rows, rows, strict=True)]
        self.time += len(ends)

    @precondition(lambda self: self.time)
    @rule(ends=ends)
    def interrupted_write(self, ends):
        """The rows that it was overwriting are lost, its own never appear, and episodes break."""
        ends = ends[: self.steps]
        with (
            mock.patch.object(self.buffer._table.ring, "end_write", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            self.buffer.extend(self.batch(ends)[1])
        self.rows = [env[max(0, len(env) + len(ends) - self.steps) :] for env in self.rows]
        self.stacks = [None] * self.num_envs

    @rule()
    def empty(self):
        self.buffer.empty()
        self.forget()

    @rule(into_itself=st.booleans())
    def save_and_load(self, into_itself):
        with tempfile.TemporaryDirectory() as folder:
            self.buffer.dumps(folder)
            self.buffer = self.buffer if into_itself else self.new()
            self.buffer.loads(folder)

    @precondition(lambda self: self.held is not None and self.weighted)
    @rule(scale=st.sampled_from([0.5, 1.0]))
    def update_priorities(self, scale):
        sample = self.held[:6]
        errors = (sample["code"] % 3 + 1) * scale
        self.buffer.update_tensordict_priority(sample.set("td_error", errors))
        priorities = dict(zip(sample["code"].tolist(), errors.tolist(), strict=True))
        for row in (row for env in self.rows for row in env if row.code in priorities):
            row.priority = priorities[row.code]
            self.largest = max(self.largest, row.priority)

    def window(self, env, start, length):
        return [row for row in env[start : start + length] if row.episode == env[start].episode]

    def possible(self, length):
        """Every slice that may be drawn, padded, with the priority of its first row."""
        found = {}
        for env in self.rows:
            for start, row in enumerate(env):
                codes = [each.code for each in self.window(env, start, length)]
                begins = start == 0 or env[start - 1].episode != row.episode
                if len(codes) == length or (begins and not self.strict):
                    found[(*codes, *codes[-1:] * (length - len(codes)))] = row.priority
        return found

    @rule(length=st.integers(1, 4))
    def sample(self, length):
        length = length if self.slicing else 1
        if not (possible := self.possible(length)):
            with pytest.raises(RuntimeError, match=r"empty|longest"):
                self.buffer.sample(1000 * length)
            return
        sample = self.held = self.buffer.sample(1000 * length)
        drawn = list(map(tuple, sample["code"].reshape(-1, length).tolist()))
        assert set(drawn) == set(possible)
        if self.weighted:
            weights = [min(possible.values()) / possible[codes] for codes in drawn]
            assert sample["priority_weight"][::length].tolist() == pytest.approx(weights)
        expected = set()
        for env in self.rows:
            for start, row in enumerate(env):
                steps = self.window(env, start, self.n_steps)
                total = sum(step.code for step in steps)
                expected.add((row.code, row.slot, *row.before, *steps[-1].after, total))
        keys = "code", "index", "frames", ("next", "frames"), ("next", "reward")
        table = torch.cat([sample[key].reshape(len(sample), -1) for key in keys], 1)
        assert set(map(tuple, table.tolist())) <= expected

    @invariant()
    def holds_the_models_rows(self):
        assert len(self.buffer) == sum(map(len, self.rows))
        assert self.buffer.write_count == self.time * self.num_envs
        if self.rows[0]:
            stored = self.buffer[:].reshape(-1)
            rows = [row for env in self.rows for row in sorted(env, key=lambda row: row.slot)]
            assert stored["index"].tolist() == [row.slot for row in rows]
            assert stored["frames"].tolist() == [row.before for row in rows]
            assert stored["next", "frames"].tolist() == [row.after for row in rows]


TestAgainstPlainLists = Machine.TestCase
TestAgainstPlainLists.settings = settings(
    max_examples=120, stateful_step_count=25, deadline=None, derandomize=True
)
