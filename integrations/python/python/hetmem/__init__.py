"""Memory pools, budgets and a prefix cache for host, NUMA, GPU and disk memory."""

import importlib
from types import ModuleType

from hetmem._native import (
    Budget,
    BudgetHolder,
    Buffer,
    CacheEvent,
    CacheLease,
    CacheStats,
    CacheTierStats,
    Error,
    Inventory,
    KeyHasher,
    Lease,
    Pool,
    PoolStats,
    PrefixCache,
    ProbeFailure,
    Resource,
    __version__,
    discover,
)

__all__ = [
    "Budget",
    "BudgetHolder",
    "Buffer",
    "CacheEvent",
    "CacheLease",
    "CacheStats",
    "CacheTierStats",
    "Error",
    "Inventory",
    "KeyHasher",
    "Lease",
    "Pool",
    "PoolStats",
    "PrefixCache",
    "ProbeFailure",
    "Resource",
    "__version__",
    "discover",
]


def __getattr__(name: str) -> ModuleType:
    # Each of these imports a large library that the program may not have.
    if name in ("cupy", "numpy", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
