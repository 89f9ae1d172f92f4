"""hetmem as PyTorch's whole allocator."""

import ctypes
import os
import threading

import pytest
import torch
from rig import (
    MIB,
    add_one,
    copy_slowly,
    empty,
    filled,
    is_simulated,
    need_simulated_driver,
    need_two_devices,
    overwrite_free_memory,
    values,
)

import hetmem
from hetmem.torch import install, reset_peak, stats


def test_tensors_come_from_the_pool_and_keep_their_bytes():
    install()
    assert not torch.cuda.is_initialized()
    host = torch.arange(1000, dtype=torch.int32)
    tensor = host.cuda()
    assert stats().live_bytes == 4000
    assert stats().reserved_bytes >= 4000
    assert torch.equal(tensor.clone().cpu(), host)


def test_a_stream_reuses_its_freed_memory_at_once():
    install()
    addresses = {empty().data_ptr() for _ in range(100)}
    assert len(addresses) == 1


def test_record_stream_keeps_memory_until_that_stream_is_done():
    install()
    source, target, zeros = filled(1), empty(), filled(0)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        copy_slowly(target, source)
    source.record_stream(side)
    del source
    empty().copy_(zeros)
    torch.cuda.synchronize()
    assert values(target) == {1}


def test_record_stream_takes_the_default_stream():
    install()
    target, zeros = empty(), filled(0)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        source = filled(1)
    copy_slowly(target, source)
    source.record_stream(torch.cuda.default_stream())
    with torch.cuda.stream(side):
        del source
        empty().copy_(zeros)
    torch.cuda.synchronize()
    assert values(target) == {1}


def test_record_stream_ignores_memory_that_is_not_from_the_allocator():
    install()
    owner = filled(3)
    view = torch.from_dlpack(owner[256:])
    for tensor in view, empty(0):
        tensor.record_stream(torch.cuda.Stream())
    assert values(view) == {3}


@pytest.mark.parametrize("reader", ["first", "current"])
def test_a_free_waits_for_the_first_stream_and_the_current_one(reader):
    install()
    target, zeros = empty(), filled(0)
    streams = {"first": torch.cuda.Stream(), "current": torch.cuda.current_stream()}
    with torch.cuda.stream(streams["first"]):
        source = filled(1)
    with torch.cuda.stream(streams[reader]):
        copy_slowly(target, source)
    del source
    overwrite_free_memory(zeros)
    torch.cuda.synchronize()
    assert values(target) == {1}


def test_empty_cache_gives_idle_memory_back_to_the_device():
    install()
    kept, dropped = filled(5, 2 * MIB), empty(64 * MIB)
    free_before, _ = torch.cuda.mem_get_info()
    del dropped
    assert stats().reserved_bytes >= 66 * MIB
    torch.cuda.empty_cache()
    assert stats().reserved_bytes == 2 * MIB
    assert torch.cuda.mem_get_info()[0] >= free_before + 60 * MIB
    assert values(kept) == {5}


def test_empty_cache_waits_for_streams_that_it_was_not_told_of():
    install()
    target, source = empty(4 * MIB), filled(1, 4 * MIB)
    with torch.cuda.stream(torch.cuda.Stream()):
        copy_slowly(target, source)
    del source
    torch.cuda.empty_cache()
    torch.cuda.synchronize()
    assert values(target) == {1}


def test_empty_tensors_take_no_memory_and_can_all_be_freed():
    install()
    tensors = [empty(0) for _ in range(3)]
    assert [tensor.untyped_storage().data_ptr() for tensor in tensors] == [0, 0, 0]
    assert tensors[0].resize_(10).data_ptr() != 0
    del tensors
    assert stats().live_bytes == 0


def test_out_of_memory_is_pytorchs_exception_with_our_message():
    install(limit="64MiB")
    held = filled(2, 48 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match="hetmem: .*32 MiB.*limit.*64 MiB"):
        empty(32 * MIB)
    assert stats().live_bytes == 48 * MIB
    assert values(held) == {2}
    del held
    assert values(filled(4, 32 * MIB)) == {4}


@pytest.mark.parametrize("nbytes", [1 << 42, (1 << 63) - 1])
def test_more_than_the_device_has_is_an_exception(nbytes):
    install()
    with pytest.raises(RuntimeError, match="hetmem: "):
        empty(nbytes)
    assert values(filled(4)) == {4}


def test_out_of_memory_in_autograds_thread_reaches_the_caller():
    class Greedy(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor):
            return tensor.clone()

        @staticmethod
        def backward(context, gradient):
            return gradient.new_empty(64 * MIB)

    install(limit=16 * MIB)
    output = Greedy.apply(torch.ones(4).cuda().requires_grad_())
    with pytest.raises(torch.OutOfMemoryError, match="hetmem: "):
        output.backward(torch.ones(4).cuda())


def test_our_statistics_follow_the_tensors():
    install()
    assert stats().reserved_bytes == 0
    first, second = empty(1000), empty(3 * MIB)
    del second
    assert (stats().live_bytes, stats().peak_live_bytes) == (1000, 3 * MIB + 1000)
    assert stats().peak_reserved_bytes >= stats().reserved_bytes > 3 * MIB
    reset_peak()
    assert stats(first.device).peak_live_bytes == 1000
    assert "live_bytes=1000" in repr(stats("cuda:0"))
    with pytest.raises(ValueError, match="no CUDA device"):
        stats(100)


UNSUPPORTED = {
    "memory_allocated": torch.cuda.memory_allocated,
    "max_memory_reserved": torch.cuda.max_memory_reserved,
    "reset_peak_memory_stats": torch.cuda.reset_peak_memory_stats,
    "snapshot": torch.cuda.memory_snapshot,
    "history": torch.cuda.memory._record_memory_history,
    "sharing with a process": lambda: empty().untyped_storage()._share_cuda_(),
    "torch.compile's graphs": lambda: torch._C._cuda_getCheckpointState(0, (0, 1)),
    "MemPool": torch.cuda.MemPool,
}


@pytest.mark.parametrize("name", UNSUPPORTED)
def test_what_pytorch_cannot_do_with_another_allocator_raises(name):
    install()
    tensor = filled(1)
    with pytest.raises(RuntimeError, match="does not yet support"):
        UNSUPPORTED[name]()
    assert values(tensor) == {1}


def test_cudnn_benchmark_raises():
    if is_simulated():
        pytest.skip("cuDNN needs a real GPU")
    install()
    torch.backends.cudnn.benchmark = True
    with pytest.raises(RuntimeError, match="does not yet support"):
        torch.nn.Conv2d(8, 8, 3).cuda()(torch.ones(4, 8, 32, 32).cuda())


def test_installing_late_or_twice_is_refused():
    with pytest.raises(ValueError, match="lots"):
        install(limit="lots")
    with pytest.raises(hetmem.Error, match="need install"):
        stats()
    install(limit="8MiB")
    with pytest.raises(hetmem.Error, match="replaced already"):
        install()
    with pytest.raises(hetmem.Error, match="own allocator"):
        hetmem.torch.mem_pool(hetmem.Pool("cuda:0"))
    with pytest.raises(torch.OutOfMemoryError):
        empty(16 * MIB)


def test_installing_after_the_first_tensor_is_refused():
    tensor = filled(1)
    with pytest.raises(hetmem.Error, match="before PyTorch first uses CUDA"):
        install()
    assert values(tensor) == {1}


def test_each_device_has_a_pool_and_a_limit_of_its_own():
    install(limit="32MiB")
    need_two_devices()
    first = empty(24 * MIB, "cuda:0")
    assert not torch._C._cuda_hasPrimaryContext(1)
    second = empty(20 * MIB, "cuda:1")
    assert (stats(0).live_bytes, stats(1).live_bytes) == (24 * MIB, 20 * MIB)
    del second
    torch.cuda.empty_cache()
    assert (stats(0).live_bytes, stats(1).reserved_bytes) == (first.nbytes, 0)


def test_tensors_are_copied_between_devices():
    install()
    need_two_devices()
    there = filled(7, device="cuda:0").to("cuda:1")
    assert values(there) == values(there.to("cuda:0")) == {7}


def test_kernels_reach_the_tensors_of_a_peer():
    need_simulated_driver()
    install()
    tensors = [filled(0, 4, device) for device in ("cuda:0", "cuda:1")]
    add_one(tensors[0], "cuda:1")
    add_one(tensors[1], "cuda:0")
    assert [tensor.tolist() for tensor in tensors] == [[1, 0, 0, 0]] * 2


def test_devices_with_no_peer_access_get_memory_that_a_plain_copy_can_reach():
    need_simulated_driver()
    os.environ["MEMORY_SIM_PEER_ACCESS"] = "false"
    install()
    tensor = filled(7)
    assert values(tensor.to("cuda:1")) == {7}
    # That is memory from cuMemAlloc, which is also the only kind that has such a handle.
    handle, address = ctypes.create_string_buffer(64), ctypes.c_void_p(tensor.data_ptr())
    assert ctypes.CDLL("libcuda.so.1").cuIpcGetMemHandle(handle, address) == 0


def test_record_stream_takes_a_stream_of_another_device():
    install()
    need_two_devices()
    source, side = filled(1, device="cuda:0"), torch.cuda.Stream("cuda:1")
    address = source.data_ptr()
    source.record_stream(side)
    with torch.cuda.stream(side):
        copy_slowly(empty(device="cuda:1"), empty(device="cuda:1"))
    del source
    assert empty(device="cuda:0").data_ptr() != address


def test_threads_on_their_own_streams_never_see_each_others_bytes():
    install(limit="64MiB")
    seen = {}

    def work(value):
        with torch.cuda.stream(torch.cuda.Stream()):
            sizes = [256 << (step * value % 14) for step in range(40)]
            seen[value] = set().union(*(values(filled(value, size).clone()) for size in sizes))

    threads = [threading.Thread(target=work, args=(value,)) for value in (1, 3, 5, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert seen == {value: {value} for value in (1, 3, 5, 9)}
    assert stats().live_bytes == 0
