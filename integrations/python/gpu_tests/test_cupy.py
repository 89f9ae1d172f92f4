"""CuPy's hook.

CuPy has NVIDIA's runtime built in, which does not start on the simulated driver. So most tests give
real CuPy the device and the stream that are current in PyTorch, and look at its memory there.
"""

import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from rig import (
    MIB,
    copy_slowly,
    empty,
    filled,
    is_simulated,
    need_two_devices,
    overwrite_free_memory,
    values,
)

import hetmem

cupy = pytest.importorskip("cupy")


def use_with_pytorchs_streams(*pools):
    def current_stream(device):
        stream = torch.cuda.current_stream(device).cuda_stream
        return cupy.cuda.ExternalStream(stream, device)

    cupy.cuda.runtime.getDevice = torch.cuda.current_device
    cupy.cuda.get_current_stream = current_stream
    cupy.cuda.set_allocator(hetmem.cupy.allocator(*pools))


def tensor_on(pointer):
    """A view that does not keep the memory alive."""
    device = torch.device("cuda", pointer.device_id)
    storage = torch._C._construct_storage_from_data_pointer(pointer.ptr, device, pointer.mem.size)
    return empty(0, device).set_(storage)


def test_real_arrays_come_from_the_pool():
    if is_simulated():
        pytest.skip("CuPy needs a real GPU")
    pool = hetmem.Pool("cuda:0", limit="64MiB")
    with cupy.cuda.using_allocator(hetmem.cupy.allocator(pool)):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            array = cupy.arange(MIB, dtype=cupy.int64) * 2
        stream.synchronize()
        del stream
        assert pool.stats().live_bytes == 8 * MIB
        assert int(array.sum()) == MIB * (MIB - 1)
        assert cupy.empty(0).data.ptr == 0
        with pytest.raises(MemoryError, match="limit"):
            cupy.empty(64 * MIB)
    del array
    pool.trim()
    assert pool.stats().reserved_bytes == 0


def test_memory_lives_as_long_as_its_pointer():
    use_with_pytorchs_streams(pool := hetmem.Pool("cuda:0", limit="8MiB"))
    pointer = cupy.cuda.alloc(MIB)
    assert (pool.stats().live_bytes, pointer.mem.size, pointer.device_id) == (MIB, MIB, 0)
    assert values(tensor_on(pointer).copy_(filled(3))) == {3}
    assert cupy.cuda.alloc(0).ptr == 0
    with pytest.raises(MemoryError, match="limit"):
        cupy.cuda.alloc(8 * MIB)
    address = pointer.ptr
    del pointer
    assert pool.stats().live_bytes == 0
    assert cupy.cuda.alloc(MIB).ptr == address


@pytest.mark.parametrize("reader", ["first", "current"])
def test_a_free_waits_for_the_first_stream_and_the_current_one(reader):
    pool = hetmem.Pool("cuda:0")
    use_with_pytorchs_streams(pool)
    ones, zeros, target = filled(1), filled(0), empty()
    streams = {"first": torch.cuda.Stream(), "current": torch.cuda.current_stream()}
    with torch.cuda.stream(streams["first"]):
        pointer = cupy.cuda.alloc(MIB)
        tensor_on(pointer).copy_(ones)
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[reader]):
        copy_slowly(target, tensor_on(pointer))
    del pointer
    with torch.cuda.use_mem_pool(hetmem.torch.mem_pool(pool)):
        overwrite_free_memory(zeros)
    torch.cuda.synchronize()
    assert values(target) == {1}


def test_a_stream_is_kept_while_its_memory_needs_it_and_not_for_ever():
    class Stream(SimpleNamespace):
        __hash__ = object.__hash__

    use_with_pytorchs_streams(pool := hetmem.Pool("cuda:0"))
    current = Stream(ptr=torch.cuda.Stream().cuda_stream)
    cupy.cuda.get_current_stream = lambda device: current
    pointer, first = cupy.cuda.alloc(MIB), weakref.ref(current)
    for _ in range(100):
        current = Stream(ptr=0)
        cupy.cuda.alloc(256)
    assert first() is not None
    del pointer
    pool.trim()
    gc.collect()
    assert (pool.stats().reserved_bytes, first()) == (0, None)


def test_a_capture_and_the_per_thread_stream_are_refused():
    use_with_pytorchs_streams(hetmem.Pool("cuda:0"))
    source = filled(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(hetmem.Error, match="before the capture"):
            cupy.cuda.alloc(MIB)
        output = source.clone()
    graph.replay()
    assert values(output) == {1}
    cupy.cuda.get_current_stream = lambda device: cupy.cuda.Stream.ptds
    with pytest.raises(ValueError, match="per-thread"):
        cupy.cuda.alloc(MIB)


def test_each_device_takes_from_its_own_pool():
    need_two_devices()
    pools = hetmem.Pool("cuda:0"), hetmem.Pool("cuda:1")
    use_with_pytorchs_streams(*pools)
    with torch.cuda.device(1):
        pointer = cupy.cuda.alloc(MIB)
        assert (pointer.device_id, [pool.stats().live_bytes for pool in pools]) == (1, [0, MIB])
        use_with_pytorchs_streams(pools[0])
        with pytest.raises(hetmem.Error, match="no pool on cuda:1"):
            cupy.cuda.alloc(MIB)


@pytest.mark.parametrize("backends", [[], ["host"], ["cuda:0", "cuda:0"]])
def test_the_wrong_pools_are_refused(backends):
    with pytest.raises(ValueError, match="one pool for each device|cuda:N"):
        hetmem.cupy.allocator(*map(hetmem.Pool, backends))
