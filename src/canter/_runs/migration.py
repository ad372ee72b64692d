"""Runs in version 1 of the folder's format, brought to the present one."""

from collections.abc import Iterable, Mapping
from typing import Any

from canter._learner.learner import Learner
from canter._trees import Options, Saved, State
from canter.algorithms._data.rollouts import Rollouts
from canter.algorithms._state import learners_in, optimizers_in, stateful_parts
from canter.algorithms.base import Algorithm, DataSource

_KEPT = ("collector", "policy", "episodes", "best")


def migrate_settings(settings: Options) -> None:
    """Version 1 knew fewer images and masks, and no hindsight. Its runs go on as they were."""
    if settings.get("algorithm") != "grpo":
        settings.setdefault("image_layout", "v1")
    if isinstance(replay := settings.get("replay"), dict) and "n_steps" in replay:
        replay.setdefault("hindsight", None)


def is_version_1(state: Saved) -> bool:
    return "algorithm" not in state["parts"]


def migrated_parts(parts: Saved, data: DataSource) -> State:
    """The parts of a checkpoint. `data` is new, and takes on some of the state on the way."""
    algorithm = data.algorithms[0]
    found = stateful_parts(algorithm)
    if "optimizer" in parts:
        optimizers_in(algorithm)[0].load_state_dict(parts["optimizer"])
    elif isinstance(data, Rollouts):
        _split_by_group(parts["learner"], data.algorithms)
    else:
        found["learner"].load_state_dict(parts["learner"])
    if "target" in parts:
        found["learner.0"].load_state_dict(parts["target"])
    if "explorer" in parts:
        found["exploration_policy"][-1].load_state_dict(parts["explorer"])  # type: ignore[index]
    own = {name: part.state_dict() for name, part in data.parts.items() if name != "replay"}
    return own | {name: parts[name] for name in _KEPT if name in parts}


def _split_by_group(saved: Saved, algorithms: list[Algorithm]) -> None:
    """One learner had all groups of agents, and for each a critic, a loss and its advantages."""
    (optimizer,), first = saved["optimizers"], 0
    for index, algorithm in enumerate(algorithms):
        own, found = _below(saved["loss"], f"teams.{index}."), stateful_parts(algorithm)
        learner: Learner = learners_in(algorithm)[0]
        critic, loss = learner.loss.get_submodule("critic_network"), learner.loss
        weights = {k: x for k, x in _below(own, "loss.").items() if not k.startswith("critic_net")}
        weights |= {f"critic_network.{k}": x for k, x in _below(own, "critic.").items()}
        order = [
            x for x in dict.fromkeys([*critic.parameters(), *loss.parameters()]) if x.requires_grad
        ]
        numbers = {weight: number for number, weight in enumerate(order, first)}
        now = learner.phases[0].optimizer.param_groups[0]["params"]
        old = [optimizer["state"].get(numbers.get(weight)) for weight in now]
        moments = {number: state for number, state in enumerate(old) if state is not None}
        groups = [optimizer["param_groups"][0] | {"params": list(range(len(now)))}]
        optimizers = [{"state": moments, "param_groups": groups}]
        learner.load_state_dict({**saved, "loss": weights, "optimizers": optimizers})
        found["advantages"].load_state_dict(
            {k: x for k, x in own.items() if k.startswith(("gae.", "scaler."))}
        )
        first += len(order)


def _below(state: Saved, prefix: str) -> dict[str, object]:
    return {k.removeprefix(prefix): x for k, x in state.items() if k.startswith(prefix)}


def was_frozen(frames: int, states: Iterable[Mapping[str, Any]]) -> bool:
    """Whether `schedule.frames` is not the user's choice, but a total that the run once had.

    Version 1 wrote it there when it extended a run. `states` are the checkpoints, newest first.
    """
    for state in states:
        if not is_version_1(state):
            return False
        if state["settings"]["schedule"]["frames"] is None:
            return state["settings"]["total_frames"] == frames
    return False
