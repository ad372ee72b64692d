"""Whole training. The workloads are in training.py."""

from training import WORKLOADS

from .rows import PEERS, Group, Row


def training(name, work):
    peers = [peer for peer in PEERS if any(label.startswith(peer) for label in work.contenders)]
    return Row(name, work.contenders, dict.fromkeys(peers) | work.targets, work.frames, work.slow)


ROWS = [training(name, work) for name, work in WORKLOADS.items()]
GROUPS = [
    Group(
        "training",
        "frames/s",
        ROWS,
        rounds=7,
        seconds=0.4,
        parallel=True,
        judged="canter",
        lead_in=10,
    )
]
