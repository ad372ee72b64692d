"""Collectors: a policy and envs in, batches out."""

from canter.collectors.multi import MultiAsyncCollector, MultiSyncCollector
from canter.collectors.single import Collector

SyncDataCollector = Collector
MultiSyncDataCollector = MultiSyncCollector
MultiaSyncDataCollector = MultiAsyncCollector

__all__ = [
    "Collector",
    "MultiAsyncCollector",
    "MultiSyncCollector",
    "MultiSyncDataCollector",
    "MultiaSyncDataCollector",
    "SyncDataCollector",
]
