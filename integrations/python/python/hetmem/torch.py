"""PyTorch's CUDA tensors in hetmem's pools: all of them, or those of one `MemPool`."""

import sys
from collections.abc import Callable, Sequence
from typing import ClassVar
from weakref import WeakKeyDictionary

import torch

from hetmem import _native
from hetmem._native import Error, Pool, TorchStats

__all__ = ["TorchStats", "install", "mem_pool", "reset_peak", "sleep", "stats", "wake"]

_is_installed = False
_sleeping: WeakKeyDictionary[Pool, _native.SleepingPool] = WeakKeyDictionary()


class _MemPool(torch.cuda.MemPool):  # type: ignore[misc]
    """PyTorch aborts if a `MemPool` ends during a capture, so this one then waits for the next."""

    _postponed: ClassVar[list["_MemPool"]] = []

    def __init__(self, hooks: _native.SegmentHooks) -> None:
        super().__init__(torch._C._cuda_customAllocator(hooks.alloc, hooks.free))
        self._hooks = hooks

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing():
            return
        if torch.cuda._is_in_bad_fork() or torch.cuda.is_current_stream_capturing():
            self._postponed.append(self)
        else:
            self._postponed.clear()


def install(limit: int | str | None = None) -> None:
    """Makes hetmem PyTorch's allocator on every CUDA device. Call it before CUDA is first used.

    `limit` is the most that each device's pool may hold, written as for `hetmem.Pool`.
    """
    global _is_installed
    if _is_replaced():
        raise Error("PyTorch's allocator has been replaced already")
    if torch.cuda.is_initialized():
        raise Error("call install() before PyTorch first uses CUDA, or use mem_pool() instead")
    hooks = _native.torch_allocator_hooks(torch._C.__file__, limit)
    allocator = torch._C._cuda_customAllocator(hooks["alloc"], hooks["free"])
    # PyTorch silently does nothing for a hook that is not set.
    allocator.set_record_stream_fn(hooks["record_stream"])
    allocator.set_reset_fn(hooks["empty_cache"])
    allocator.set_begin_allocate_to_pool(hooks["begin_capture"])
    allocator.set_end_allocate_to_pool_fn(hooks["end_capture"])
    allocator.set_release_pool(hooks["release_graph"])
    torch._C._cuda_changeCurrentAllocator(allocator)
    _is_installed = True


def mem_pool(pool: Pool, *, peers: Sequence[int] = ()) -> torch.cuda.MemPool:
    """A `MemPool` that takes its memory from `pool`, for `torch.cuda.use_mem_pool` or a graph.

    `peers` are the other devices that will use its tensors or copy them.
    """
    if _is_replaced():
        raise Error("a MemPool needs PyTorch's own allocator, which has been replaced")
    hooks = _native.torch_segment_hooks(torch._C.__file__, pool, peers)
    with torch.cuda.device(hooks.device):
        return _MemPool(hooks)


def sleep(pool: Pool, *, offload: bool) -> None:
    """Gives all of the memory of a `MemPool`'s pool back to the device, and keeps its addresses.

    With `offload` the contents wait in pinned host memory, and otherwise they are lost. Until
    `wake`, do not use the pool's tensors, make new ones in it or replay a graph that uses it.
    """
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise Error("a pool cannot sleep during a capture, since it must wait for the device")
    _sleeping[pool] = _native.torch_sleep(pool, offload)


def wake(pool: Pool) -> None:
    """Makes the tensors and graphs of a sleeping pool usable. After an error it still sleeps."""
    if pool not in _sleeping:
        raise ValueError("the pool is not asleep")
    _sleeping[pool].wake()
    del _sleeping[pool]


def stats(device: torch.device | str | int | None = None) -> TorchStats:
    """The figures of a device after `install`, by default those of the current one."""
    return _native.torch_stats(_ordinal(device))


def reset_peak(device: torch.device | str | int | None = None) -> None:
    """Lowers a device's `peak_live_bytes` to its `live_bytes`."""
    _native.torch_reset_peak(_ordinal(device))


def _is_replaced() -> bool:
    if torch.version.cuda is None:
        raise Error(f"hetmem.torch needs a CUDA build of PyTorch, not {torch.__version__}")
    return bool(torch.cuda.get_allocator_backend() == "pluggable")


def _ordinal(device: torch.device | str | int | None) -> int:
    if not _is_installed:
        raise Error("these figures need install(); for a MemPool, use PyTorch's and pool.stats()")
    ordinal: int = torch.cuda._get_device_index(device, optional=True)
    if not 0 <= ordinal < torch.cuda.device_count():
        raise ValueError(f"there is no CUDA device {ordinal}")
    return ordinal
