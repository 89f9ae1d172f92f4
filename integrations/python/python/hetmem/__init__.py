"""Memory pools, budgets and a prefix cache for host, NUMA, GPU and disk memory."""

import importlib
from types import ModuleType

from hetmem._native import Error, Pool, PoolStats, __version__

__all__ = ["Error", "Pool", "PoolStats", "__version__"]


def __getattr__(name: str) -> ModuleType:
    # Each of these imports a large library that the program may not have.
    if name in ("cupy", "numpy", "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
