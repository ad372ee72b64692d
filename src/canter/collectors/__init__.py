"""Collectors: a policy and envs in, batches out."""

from canter.collectors.multi import AsyncCollector, MultiAsyncCollector, MultiSyncCollector
from canter.collectors.single import Collector

SyncDataCollector = Collector
MultiSyncDataCollector = MultiSyncCollector
MultiaSyncDataCollector = MultiAsyncCollector

__all__ = [
    "AsyncCollector",
    "Collector",
    "MultiAsyncCollector",
    "MultiSyncCollector",
    "MultiSyncDataCollector",
    "MultiaSyncDataCollector",
    "SyncDataCollector",
]
