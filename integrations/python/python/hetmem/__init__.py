"""Memory pools, budgets and a prefix cache for host, NUMA, GPU and disk memory."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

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

# A type checker that saw `__getattr__` would accept any misspelt name.
if TYPE_CHECKING:
    from hetmem import cupy as cupy
    from hetmem import numpy as numpy
    from hetmem import torch as torch
else:

    def __getattr__(name: str) -> ModuleType:
        # Each of these imports a large library that the program may not have.
        if name in ("cupy", "numpy", "torch"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
