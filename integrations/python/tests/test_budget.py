import pytest

import hetmem

MIB = 1 << 20


def test_a_pool_gives_its_idle_memory_to_another_under_the_same_budget():
    budget = hetmem.Budget("host", "16MiB")
    first, second = hetmem.Pool("host", budget=budget), hetmem.Pool("host", budget=budget)
    held = first.alloc(12 * MIB)
    with pytest.raises(MemoryError, match="16 MiB"):
        second.alloc(12 * MIB)
    del held
    assert second.alloc(12 * MIB).nbytes == 12 * MIB
    assert first.stats().reserved_bytes <= 4 * MIB
    assert 12 * MIB <= budget.peak_bytes <= budget.limit_bytes == 16 * MIB


def test_a_lease_grows_shrinks_and_ends():
    budget = hetmem.Budget("host", 1000, name="process")
    with budget.lease("sort", 600) as lease:
        with pytest.raises(MemoryError, match="sort"):
            lease.grow(500)
        lease.grow(300)
        lease.shrink(100)
        assert (lease.nbytes, budget.held_bytes, budget.available_bytes) == (800, 800, 200)
        [holder] = budget.holders()
        assert (holder.name, holder.budget, holder.held_bytes) == ("sort", "process", 800)
    assert budget.held_bytes == 0
    with pytest.raises(ValueError, match="released"):
        lease.grow(1)


def test_a_nested_budget_has_a_share_of_the_outer_one():
    outer = hetmem.Budget("host", 1000)
    inner = outer.nested("query", "50%")
    with inner.lease("join", 500):
        assert (inner.name, outer.held_bytes) == ("query", 500)
        with pytest.raises(MemoryError, match="query"):
            inner.lease("sort", 1)


def test_a_share_is_of_the_memory_that_discovery_finds():
    budget = hetmem.Budget("host", "50%")
    budget.refresh()
    assert budget.limit_bytes == hetmem.discover().resources[0].total_bytes // 2
