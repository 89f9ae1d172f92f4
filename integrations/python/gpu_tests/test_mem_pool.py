"""A pool beneath PyTorch's own allocator, as a `MemPool`."""

import pytest
import torch
from rig import MIB, add_one, copy_slowly, empty, filled, is_simulated, need_two_devices, values
from torch.cuda import use_mem_pool

import hetmem
from hetmem.torch import mem_pool, sleep, wake


def test_tensors_come_from_the_pool_and_pytorchs_statistics_work():
    pool = hetmem.Pool("cuda:0")
    outside = empty()
    with use_mem_pool(mem_pool(pool)):
        inside, nothing = filled(3, 100), empty(0)
    assert pool.stats().live_bytes == 2 * MIB
    assert torch.cuda.memory_allocated() == outside.nbytes + 512
    assert (values(inside), nothing.data_ptr()) == ({3}, 0)


def test_segments_go_back_after_the_mem_pool_and_its_tensors():
    pool = hetmem.Pool("cuda:0")
    with use_mem_pool(mem_pool(pool)):
        tensor = filled(3, 32 * MIB)
    torch.cuda.empty_cache()
    assert (pool.stats().live_bytes, values(tensor)) == (32 * MIB, {3})
    del tensor
    torch.cuda.empty_cache()
    assert (pool.stats().live_bytes, pool.trim()) == (0, 32 * MIB)


def test_a_tensor_keeps_its_pool_alive():
    with use_mem_pool(mem_pool(hetmem.Pool("cuda:0"))):
        tensor = filled(3)
    torch.cuda.empty_cache()
    assert values(tensor) == {3}


def test_a_freed_segment_is_not_reused_while_a_stream_still_reads_it():
    pool, target, zeros = hetmem.Pool("cuda:0"), empty(), filled(0)
    with torch.cuda.stream(torch.cuda.Stream()), use_mem_pool(first := mem_pool(pool)):
        source = filled(1)
        copy_slowly(target, source)
    address = source.data_ptr()
    del source, first
    with use_mem_pool(mem_pool(pool)):
        assert empty().copy_(zeros).data_ptr() == address
    torch.cuda.synchronize()
    assert values(target) == {1}


def test_each_mem_pool_uses_its_own_pool():
    pools = [hetmem.Pool("cuda:0") for _ in range(3)]
    mem_pools, tensors = [mem_pool(pool) for pool in pools], []
    for count, made in enumerate(mem_pools, 1):
        with use_mem_pool(made):
            tensors.append(empty(count * 16 * MIB))
    assert [pool.stats().live_bytes // MIB for pool in pools] == [16, 32, 48]


def test_only_the_mem_pools_that_exist_at_once_are_limited():
    pool = hetmem.Pool("cuda:0")
    kept = [mem_pool(pool) for _ in range(128)]
    with pytest.raises(hetmem.Error, match="128 exist"):
        mem_pool(pool)
    kept.pop()
    for _ in range(200):
        with use_mem_pool(mem_pool(pool)):
            empty()
    assert pool.stats().peak_reserved_bytes == 2 * MIB


def test_out_of_memory_is_pytorchs_exception_with_our_message():
    with use_mem_pool(mem_pool(hetmem.Pool("cuda:0", limit="64MiB"))):
        held = filled(2, 48 * MIB)
        for _ in range(3):
            with pytest.raises(torch.OutOfMemoryError, match="hetmem: .*32 MiB.*limit.*64 MiB"):
                empty(32 * MIB)
        assert values(held) == values(filled(2, 12 * MIB)) == {2}


def test_pytorch_empties_its_cache_before_it_gives_up():
    pool = hetmem.Pool("cuda:0", limit="64MiB")
    with use_mem_pool(mem_pool(pool)):
        tensor = empty(48 * MIB)
    del tensor
    assert pool.stats().live_bytes == 48 * MIB
    with use_mem_pool(mem_pool(pool)):
        assert values(filled(1, 32 * MIB)) == {1}


def test_out_of_memory_in_a_capture_has_our_message_too():
    made = mem_pool(hetmem.Pool("cuda:0", limit="16MiB"))
    source = filled(1)
    with (
        pytest.raises(torch.OutOfMemoryError, match="hetmem: "),
        torch.cuda.graph(torch.cuda.CUDAGraph(), pool=made.id),
    ):
        source.clone().new_empty(32 * MIB)


def test_a_graph_takes_its_memory_from_the_pool():
    pool, source = hetmem.Pool("cuda:0"), filled(1, 16 * MIB)
    made = mem_pool(pool)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=made.id):
        output = source.clone().clone()
    del made
    torch.cuda.empty_cache()
    assert pool.stats().live_bytes == 32 * MIB
    graph.replay()
    assert values(output) == {1}
    del graph, output
    torch.cuda.empty_cache()
    assert pool.stats().live_bytes == 0


def test_dropping_a_mem_pool_does_not_break_a_capture():
    pool, source = hetmem.Pool("cuda:0"), filled(1)
    with use_mem_pool(unrelated := mem_pool(pool)):
        empty()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        del unrelated
        with use_mem_pool(mem_pool(pool)):
            output = source.clone()
    graph.replay()
    assert values(output) == {1}
    del graph, output
    mem_pool(pool)
    torch.cuda.empty_cache()
    assert pool.stats().live_bytes == 0


def test_expandable_segments_do_not_bypass_the_pool():
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
    pool = hetmem.Pool("cuda:0")
    with use_mem_pool(mem_pool(pool)):
        tensor = filled(3, 16 * MIB)
    assert (pool.stats().live_bytes, values(tensor)) == (16 * MIB, {3})


def test_memory_that_is_not_on_a_cuda_device_is_refused():
    for backend in "host", "pinned:cuda:0":
        with pytest.raises(ValueError, match=f"cuda:N, not on {backend}"):
            mem_pool(hetmem.Pool(backend))


def test_a_pool_of_chunks_is_refused():
    pool = hetmem.Pool.from_config({"backend": "cuda:0", "pool": {"growth": "chunks"}})
    with pytest.raises(ValueError, match="grows by pages"):
        mem_pool(pool)


def test_a_mem_pool_belongs_to_the_device_of_its_pool():
    need_two_devices()
    pool = hetmem.Pool("cuda:1")
    made = mem_pool(pool)
    with use_mem_pool(made, device=1):
        tensor = filled(3, device="cuda:1")
    assert (pool.stats().live_bytes, values(tensor)) == (2 * MIB, {3})
    with pytest.raises(RuntimeError, match="device 1"), use_mem_pool(made, device=0):
        empty()


def test_a_peer_can_use_the_pools_tensors():
    need_two_devices()
    if not torch.cuda.can_device_access_peer(1, 0):
        pytest.skip("it needs peer access")
    with use_mem_pool(mem_pool(hetmem.Pool("cuda:0"), peers=[1])):
        tensor = filled(3)
    assert values(tensor.to("cuda:1")) == {3}
    assert values(tensor.copy_(filled(4, device="cuda:1"))) == {4}
    if is_simulated():
        add_one(tensor, "cuda:1")
        assert values(tensor) == {4, 5}


def test_tensors_and_graphs_work_again_after_their_pools_have_slept():
    model, cache, size = hetmem.Pool("cuda:0"), hetmem.Pool("cuda:0"), 32 * MIB
    sevens = filled(7, size)
    with use_mem_pool(mem_pool(model)):
        weights = empty(size)
    with use_mem_pool(mem_pool(cache)):
        pages = filled(1, size)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        pages.copy_(weights)
    with torch.cuda.stream(torch.cuda.Stream()):
        copy_slowly(weights, sevens)
    free_before, _ = torch.cuda.mem_get_info()

    sleep(model, offload=True)
    sleep(cache, offload=False)
    assert model.stats().reserved_bytes == cache.stats().reserved_bytes == 0
    assert torch.cuda.mem_get_info()[0] >= free_before + size
    with pytest.raises(RuntimeError, match="hetmem: .*sleep"), use_mem_pool(mem_pool(model)):
        empty()
    with pytest.raises(ValueError, match="asleep already"):
        sleep(model, offload=False)

    wake(model)
    assert values(weights) == {7}
    wake(cache)
    graph.replay()
    assert values(pages) == {7}
    with pytest.raises(ValueError, match="not asleep"):
        wake(model)


def test_a_sleep_in_a_capture_is_refused_and_does_not_break_it():
    with use_mem_pool(mem_pool(pool := hetmem.Pool("cuda:0"))):
        source = filled(1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(hetmem.Error, match="capture"):
            sleep(pool, offload=True)
        output = source.clone()
    graph.replay()
    assert values(output) == {1}


def test_a_wake_with_no_room_raises_and_can_be_tried_again():
    budget = hetmem.Budget("cuda:0", "48MiB")
    server, trainer = (hetmem.Pool("cuda:0", budget=budget) for _ in range(2))
    with use_mem_pool(mem_pool(server)):
        weights, dropped = filled(7, 16 * MIB), empty(16 * MIB)
    sleep(server, offload=True)
    with use_mem_pool(mem_pool(trainer)):
        gradients = empty(40 * MIB)
    with pytest.raises(MemoryError, match="to wake"):
        wake(server)
    del gradients, dropped
    torch.cuda.empty_cache()
    wake(server)
    assert (values(weights), server.stats().live_bytes) == ({7}, 16 * MIB)
