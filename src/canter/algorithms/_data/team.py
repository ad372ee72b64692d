"""Off-policy data for a group of agents that share a reward."""

from collections.abc import Sequence

import torch
from torch import nn

from canter._keys import Leaves, Path
from canter.algorithms._data.adapter import is_one_choice
from canter.algorithms._data.replay import Replay
from canter.algorithms._specs import EnvSpecs
from canter.algorithms.base import Algorithm
from canter.envs._masks import mask_paths


class TeamReplay(Replay):
    """`Replay` for one group of agents, of which each makes one choice.

    A minibatch has the env's own keys for observations and actions, and those of `specs.state`.
    Its one `"reward"` is the mean of the agents', and it terminates when all of them have.

    >>> from canter.algorithms import QMIX, TeamReplay
    >>> QMIX.data is TeamReplay
    True
    """

    @classmethod
    def accepts(cls, kind: type[Algorithm], groups: Sequence[EnvSpecs]) -> bool:
        return len(groups) == 1 and groups[0].num_agents is not None and is_one_choice(groups[0])

    def _needs(self) -> str:
        return "one group of agents, each with one Discrete action"

    def _algorithm_specs(self) -> list[EnvSpecs]:
        return self.groups

    def _deployed(self, policies: list[nn.Module]) -> nn.Module:
        return policies[0]

    def _read_paths(self) -> list[Path]:
        specs = self.groups[0]
        return [*(specs.observations | specs.state), *mask_paths(specs.action_masks)]

    def _standardized(self, entries: Leaves) -> Leaves:
        return entries  # the networks do it

    def _outcomes(self, entries: Leaves, rows: Leaves, shape: torch.Size) -> Leaves:
        specs = self.groups[0]
        out = {path: entries[path] for path in specs.actions}
        ended = entries["next", *specs.flags, "terminated"].reshape(*shape, -1)
        if (present := entries.get(mask := (*specs.group, "mask"))) is not None:
            out[mask] = present = present.reshape(*shape, -1)
            # The env also marks those as gone that were only truncated, and still have a value.
            out["next", *mask] = entries["next", *mask].reshape_as(present) | (present & ~ended)
            ended = ~out["next", *mask] | ended
        done = specs._episode_ends(entries).unsqueeze(-1)
        ended = ended.all(-1, keepdim=True) & done
        flags = {"done": done, "terminated": ended, "truncated": done & ~ended}
        reward = entries[specs.reward_key].reshape(*shape, -1).float().mean(-1, keepdim=True)
        return out | {("next", name): x for name, x in (flags | {"reward": reward}).items()}

    def _observe_stored(self, entries: Leaves) -> None:
        for module, specs in self._features:
            module.observe(entries, specs._acting_rows(entries))
