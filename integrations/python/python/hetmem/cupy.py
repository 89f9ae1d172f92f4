"""CuPy's arrays in hetmem's pools."""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress

import cupy

from hetmem import _native
from hetmem._native import Error, Pool

__all__ = ["allocator"]

# A stream that is remembered stays alive, and some programs make one for each task.
_MOST_STREAMS = 64


def allocator(*pools: Pool) -> Callable[[int], cupy.cuda.MemoryPointer]:
    """A function for `cupy.cuda.set_allocator` or `using_allocator`, with a pool for each device."""
    by_device = dict(zip(_native.cupy_enable_peer_access(pools), pools, strict=True))
    if not pools or len(by_device) < len(pools):
        raise ValueError("give one pool for each device that CuPy will use")

    @functools.lru_cache(_MOST_STREAMS)
    def wrap(device: int, stream: cupy.cuda.Stream) -> _native.CupyStream:
        if device not in by_device:
            raise Error(f"the allocator has no pool on cuda:{device}")
        return _native.CupyStream(by_device[device], stream)

    def allocate(nbytes: int) -> cupy.cuda.MemoryPointer:
        device = cupy.cuda.runtime.getDevice()
        if nbytes == 0:
            return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(0, 0, None, device), 0)
        block = wrap(device, cupy.cuda.get_current_stream(device)).alloc(nbytes)
        owner = _Owner(block, device, wrap)
        memory = cupy.cuda.UnownedMemory(block.address, nbytes, owner, device)
        return cupy.cuda.MemoryPointer(memory, 0)

    return allocate


class _Owner:
    """Frees a block behind the current stream, as well as the one that it was allocated on."""

    __slots__ = ("block", "device", "wrap")

    def __init__(
        self,
        block: _native.CupyBlock,
        device: int,
        wrap: Callable[[int, cupy.cuda.Stream], _native.CupyStream],
    ) -> None:
        self.block, self.device, self.wrap = block, device, wrap

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # Programs make an array on one stream, and then use and drop it on another. CuPy's own pool
        # forgives that, since it keeps the memory for the first stream. Ours gives it to any.
        if is_finalizing():
            return
        # A forked child cannot use the GPU, and the per-thread stream cannot be followed.
        with suppress(RuntimeError, ValueError):
            self.block.use_on(self.wrap(self.device, cupy.cuda.get_current_stream(self.device)))
