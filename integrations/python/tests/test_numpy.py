import gc
import os
import threading

import numpy as np
import pytest
from numpy._core.multiarray import get_handler_name

import hetmem

MIB = 1 << 20


@pytest.fixture
def pool():
    return hetmem.Pool("host", track=True)


def test_arrays_come_from_the_pool_only_inside_the_block(pool):
    with hetmem.numpy.use(pool):
        inside = np.ones(MIB, np.uint8)
    outside = inside * 2
    assert [get_handler_name(it) for it in [inside, outside]] == ["hetmem", "default_allocator"]
    [block] = pool.snapshot()["blocks"]
    assert (block["address"], block["bytes"], block["label"]) == (inside.ctypes.data, MIB, "numpy")
    del inside
    assert pool.stats().live_bytes == 0


def test_blocks_nest_and_an_exception_restores_the_handler(pool):
    inner = hetmem.Pool("host")
    with hetmem.numpy.use(pool):
        with pytest.raises(KeyError), hetmem.numpy.use(inner):
            arrays = [np.empty(MIB, np.uint8)]
            raise KeyError
        arrays.append(np.empty(2 * MIB, np.uint8))
    assert (inner.stats().live_bytes, pool.stats().live_bytes) == (MIB, 2 * MIB)
    assert get_handler_name() == "default_allocator"


def test_an_array_outlives_the_pool_and_is_freed_on_another_thread():
    budget = hetmem.Budget("host", "64MiB")
    with hetmem.numpy.use(hetmem.Pool("host", budget=budget)):
        arrays = [np.arange(100_000)]
    gc.collect()
    assert arrays[0].sum() == 4_999_950_000 and budget.held_bytes > 0
    thread = threading.Thread(target=arrays.clear)
    thread.start()
    thread.join()
    assert budget.held_bytes == 0


@pytest.mark.parametrize("size", [0, 1, 5000, MIB, 33 * MIB + 1])
def test_zeros_are_zero_in_reused_memory_and_spare_their_neighbours(pool, size):
    with hetmem.numpy.use(pool):
        before, used, after = (np.full(n, 255, np.uint8) for n in [300_000, size, 300_000])
        address = used.ctypes.data
        del used
        zeros = np.zeros(size, np.uint8)
    assert zeros.ctypes.data == address
    assert not zeros.any() and before.min() == after.min() == 255


def test_large_zeros_use_no_memory_until_they_are_written(pool):
    def resident():
        with open("/proc/self/statm") as statm:
            return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

    before = resident()
    with hetmem.numpy.use(pool):
        zeros = np.zeros(256 * MIB, np.uint8)
    assert resident() - before < zeros.nbytes // 8


def test_resizing_keeps_the_values_and_a_failure_loses_none():
    pool = hetmem.Pool("host", "8MiB")
    with hetmem.numpy.use(pool):
        array = np.arange(1000)
        with pytest.raises(MemoryError):
            np.empty(9 * MIB, np.uint8)
    array.resize(500_000, refcheck=False)
    assert pool.stats().live_bytes >= array.nbytes
    with pytest.raises(MemoryError):
        array.resize(5_000_000, refcheck=False)
    array.resize(10, refcheck=False)
    assert array.tolist() == list(range(10))


def test_memory_that_the_cpu_cannot_address_is_refused(tmp_path):
    with pytest.raises(ValueError, match="disk"):
        hetmem.numpy.use(hetmem.Pool("disk", dir=tmp_path)).__enter__()


def test_importing_the_package_does_not_import_numpy(run_script):
    assert run_script("import sys, hetmem; print('numpy' in sys.modules)") == "False\n"
