"""The plain data in a user's `EnvBase` or `Transform` that has no `state_dict` of its own."""

from canter._trees import Saved, State
from canter.envs._plain_data import PlainData, warn_of
from canter.envs._plain_data.objects import has_own_state, package_of
from canter.envs.base import EnvBase

# canter's own attributes, and those that a module's `state_dict` has
_SKIPPED = {*vars(EnvBase()), "_step_layout", "_action_masks", "_own", "_driver", "_layers"}
_SKIPPED |= {"_parent", "_attached_as", "_on_change", "_envs"}


class ModuleData:
    def __init__(self, env: EnvBase) -> None:
        roots = [
            part
            for part in env.modules()
            if package_of(type(part)) not in ("canter", "torch") and not has_own_state(part)
        ]
        self.data = PlainData(roots, _SKIPPED) if roots else None
        # An env that inherits a `state_dict` from one of canter's knows best if it is restored.
        simulator = env._innermost
        self.has_simulator = any(root is simulator for root in roots) and (
            type(simulator).state_dict is EnvBase.state_dict
        )
        self.restored = False  # whether the last `load` put the simulator back in its episode

    def save(self) -> State | None:
        return None if self.data is None else self.data.save()

    def load(self, state: Saved | None) -> None:
        self.restored = False
        if self.data is not None and state is not None:
            warn_of(lost := self.data.load(state))
            self.restored = self.has_simulator and not lost and not state["simulated"]
