"""Past one machine: collection and replay on Ray, and learning under torchrun."""

from canter.collectors._ray import RayCollector
from canter.distributed._normalizers import sync_normalizers
from canter.distributed._replay import RayReplayBuffer

__all__ = ["RayCollector", "RayReplayBuffer", "sync_normalizers"]
