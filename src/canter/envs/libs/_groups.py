"""Groups of agents."""

import enum
from collections.abc import Mapping, Sequence
from typing import TypeAlias


class MarlGroupMapType(enum.Enum):
    """Two usual values of `group_map`."""

    ALL_IN_ONE_GROUP = 1
    ONE_GROUP_PER_AGENT = 2

    def get_group_map(self, agent_names: Sequence[object]) -> dict[str, list[object]]:
        if self is MarlGroupMapType.ALL_IN_ONE_GROUP:
            return {"agents": list(agent_names)}
        return {str(name): [name] for name in agent_names}


GroupMap: TypeAlias = Mapping[str, Sequence[object]] | MarlGroupMapType | None
