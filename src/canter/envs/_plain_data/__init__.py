"""The plain data in a user's objects, saved and put back without pickle.

A saved value is None, a bool, a number or a string, or else a dict that names its `"kind"`.
Loading runs no constructor, and makes objects only of classes that the user's own modules hold.
"""

import warnings
from collections.abc import Collection, Sequence
from typing import Any

from canter._trees import Saved, State
from canter.envs._plain_data.loading import Loader, LostError
from canter.envs._plain_data.objects import Objects, has_own_state
from canter.envs._plain_data.saving import Saver


class PlainData(Objects):
    """The data in `roots`, without their attributes in `skipped`. Make it while they are new.

    An object that is still the one that the roots were made with is filled in place, since others
    may share it. A root's own `state_dict` is saved too, and has the last word.
    """

    def __init__(self, roots: Sequence[Any], skipped: Collection[str] = ()) -> None:
        super().__init__(roots, skipped)
        Saver(self, is_first=True).roots(self.roots)

    def save(self) -> State:
        """`"whole"` in the result says whether that is all there is to the roots."""
        return self._saved(Saver(self, with_digests=True), self.roots, with_own=True)

    def sketch(self, roots: Sequence[Any], *, with_own: bool) -> State:
        """A quicker `save` of some roots, which cannot tell later what has been lost."""
        return self._saved(Saver(self), roots, with_own)

    def _saved(self, saver: Saver, roots: Sequence[Any], with_own: bool) -> dict[str, object]:
        nodes = saver.roots(roots)
        own = [
            Saver(self).node(root.state_dict(), f"{type(root).__name__}.state_dict()")
            if with_own and node is not None and has_own_state(root)
            else None
            for root, node in zip(self.roots, nodes, strict=True)
        ]
        return {"roots": nodes, "own": own, "whole": saver.is_whole, "simulated": saver.simulated}

    def load(self, state: Saved, *, trusting: bool = True) -> list[str]:
        """Returns the names of what could not be put back.

        If `trusting`, a root's own `state_dict` is taken to hold whatever else it has.
        """
        if len(state["roots"]) != len(self.roots):
            return ["the data of wrappers that have since changed"]
        loader, lost, owners = Loader(self), [], []
        for route, root, node, own in zip(
            self.routes, self.roots, state["roots"], state["own"], strict=True
        ):
            if node is not None and node["class"] != type(root).__name__:
                lost.append(f"the data of {node['class']}, which is now a {type(root).__name__}")
            elif node is not None:
                loader.lost = []
                loader.fill(root, node, route)
                if own is not None and has_own_state(root):
                    owners.append((root, own))
                if own is None or not trusting:
                    lost += [name.partition(":")[2] for name in loader.lost]
        for root, own in owners:
            loader = Loader(self)
            try:
                value = loader.value(own, None, f"{type(root).__name__}.state_dict()")
            except LostError as error:
                loader.lost.append(str(error) or f"{type(root).__name__}.state_dict()")
            else:
                root.load_state_dict(value)
            lost += loader.lost
        return lost


def warn_of(lost: Sequence[str], owner: str = "the env") -> None:
    if names := list(dict.fromkeys(lost)):
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        warnings.warn(
            f"{owner} goes on without {', '.join(names[:4])}{more}, which could not be restored; "
            "give it a state_dict that returns plain data, and a load_state_dict",
            stacklevel=3,
        )
