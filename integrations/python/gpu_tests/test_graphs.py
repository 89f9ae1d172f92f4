"""CUDA graphs, where hetmem is PyTorch's whole allocator."""

import pytest
import torch
from rig import MIB, delay, empty, filled, overwrite_free_memory, values

from hetmem.torch import install, stats

SIZE = 8 * MIB


def capture_copy(source, pool=None):
    """A graph that copies `source` through a temporary. Returns it, the output and that address."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        temporary = source.clone()
        output, address = temporary.clone(), temporary.data_ptr()
        del temporary
    return graph, output, address


def reserved_after_empty_cache():
    torch.cuda.empty_cache()
    return stats().reserved_bytes


def test_a_graph_keeps_its_temporaries_from_other_tensors():
    install()
    source = filled(1, SIZE)
    graph, output, address = capture_copy(source)
    torch.cuda.empty_cache()
    others = [filled(9, SIZE) for _ in range(4)]
    assert address not in {other.data_ptr() for other in others}
    for value in 2, 3:
        source.copy_(filled(value, SIZE))
        graph.replay()
        assert values(output) == {value}
    assert all(values(other) == {9} for other in others)


def test_a_capture_reuses_what_it_frees():
    install()
    tensor = filled(1, SIZE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = tensor
        for _ in range(20):
            output = output.clone()
    graph.replay()
    assert values(output) == {1}
    assert stats().reserved_bytes <= 3 * SIZE + 2 * MIB


def test_the_pool_gives_memory_back_again_once_the_capture_has_ended():
    install()
    graph, output, _ = capture_copy(source := filled(1, SIZE))
    before = reserved_after_empty_cache()
    empty(8 * SIZE)
    assert reserved_after_empty_cache() == before
    graph.replay()
    assert values(output) == values(source)


def test_a_graphs_memory_goes_back_after_the_graph():
    install()
    source = filled(1, SIZE)
    graph, output, _ = capture_copy(source)
    graph.replay()
    with_graph = reserved_after_empty_cache()
    del graph
    assert reserved_after_empty_cache() <= with_graph - SIZE + 2 * MIB
    assert values(output) == {1}
    del output, source
    assert reserved_after_empty_cache() == 0


def test_a_request_with_no_room_takes_the_memory_of_a_dropped_graph():
    install(limit=4 * SIZE)
    source = filled(1, SIZE)
    graph, output, _ = capture_copy(source)
    with pytest.raises(torch.OutOfMemoryError):
        empty(2 * SIZE)
    del graph, output
    assert values(filled(2, 2 * SIZE)) == {2}


def test_a_graph_can_be_dropped_while_it_runs_on_another_stream():
    install()
    source, target, zeros = filled(1, SIZE), empty(SIZE), filled(0, SIZE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        target.copy_(source.clone())
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        graph.replay()
    del graph
    overwrite_free_memory(zeros)
    torch.cuda.synchronize()
    assert values(target) == {1}


def test_an_output_that_outlives_its_graph_can_be_dropped_while_any_stream_reads_it():
    install()
    source, target, zeros = filled(1, SIZE), empty(SIZE), filled(0, SIZE)
    graph, output, _ = capture_copy(source)
    graph.replay()
    del graph
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        target.copy_(output)
    del output
    overwrite_free_memory(zeros)
    torch.cuda.synchronize()
    assert values(target) == {1}


@pytest.mark.parametrize("named_by", ["handle", "graph"])
def test_graphs_that_share_a_pool_share_their_temporaries(named_by):
    install()
    ones, twos, zeros = filled(1, SIZE), filled(2, SIZE), filled(0, SIZE)
    handle = torch.cuda.graph_pool_handle() if named_by == "handle" else None
    first, first_output, first_address = capture_copy(ones, handle)
    second, second_output, second_address = capture_copy(twos, handle or first.pool())
    assert first_address == second_address
    first.replay()
    second.replay()
    assert (values(first_output), values(second_output)) == ({1}, {2})

    del first, first_output
    assert reserved_after_empty_cache() >= 5 * SIZE
    assert second_address not in overwrite_free_memory(zeros)
    second.replay()
    assert values(second_output) == {2}
    del second, second_output, ones, twos, zeros
    assert reserved_after_empty_cache() == 0


def test_graphs_with_their_own_pools_share_nothing():
    install()
    source = filled(1, SIZE)
    first, second = capture_copy(source), capture_copy(source)
    assert len({first[2], second[2], first[1].data_ptr(), second[1].data_ptr()}) == 4


def test_a_stream_that_joins_a_capture_allocates_for_the_graph():
    install()
    source, side, zeros = filled(1, SIZE), torch.cuda.Stream(), filled(0, SIZE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            branch = source.clone()
        torch.cuda.current_stream().wait_stream(side)
        output, address = branch.clone(), branch.data_ptr()
        del branch
    torch.cuda.empty_cache()
    assert address not in overwrite_free_memory(zeros)
    graph.replay()
    assert values(output) == {1}


def test_an_input_that_is_dropped_in_the_capture_stays_with_the_graph():
    install()
    source, zeros = filled(1, SIZE), filled(0, SIZE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = source.clone()
        del source
    overwrite_free_memory(zeros)
    graph.replay()
    assert values(output) == {1}


@pytest.mark.parametrize("first_ends", ["before", "after"])
def test_another_graphs_output_that_is_dropped_in_the_capture_stays_too(first_ends):
    install()
    source, zeros = filled(1, SIZE), filled(0, SIZE)
    first, middle, _ = capture_copy(source)
    first.replay()
    if first_ends == "before":
        first.reset()
    with torch.cuda.graph(second := torch.cuda.CUDAGraph()):
        output = middle.clone()
        del middle
    del first
    torch.cuda.empty_cache()
    overwrite_free_memory(zeros)
    second.replay()
    assert values(output) == {1}
    del second, source, zeros, output
    assert reserved_after_empty_cache() == 0


def test_other_streams_and_empty_cache_do_not_break_a_capture():
    install()
    source, other = filled(1, SIZE), torch.cuda.Stream()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with torch.cuda.stream(other):
            for _ in range(40):
                empty(SIZE).record_stream(torch.cuda.default_stream())
        torch.cuda.empty_cache()
        output = source.clone()
    graph.replay()
    assert values(output) == {1}
    del graph, output, source
    assert reserved_after_empty_cache() == 0


def test_out_of_memory_in_a_capture_raises_and_leaves_the_allocator_usable():
    install(limit=4 * SIZE)
    source = filled(1, SIZE)
    with (
        pytest.raises(torch.OutOfMemoryError, match="hetmem: "),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        source.clone().new_empty(3 * SIZE)
    graph, output, _ = capture_copy(source)
    graph.replay()
    assert values(output) == {1}


def test_a_capture_inside_a_capture_is_refused():
    # This is what a conditional node does, whose stream PyTorch destroys without telling us.
    install()
    source = filled(1, SIZE)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="hetmem: .*conditional nodes"):
            torch._C._cuda_beginAllocateCurrentStreamToPool(0, torch.cuda.graph_pool_handle())
        output = source.clone()
    graph.replay()
    assert values(output) == {1}
