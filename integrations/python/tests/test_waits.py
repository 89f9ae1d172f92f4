import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import hetmem

MIB = 1 << 20


# Each gives what holds all the room, and a call that wants some of it.
def pool_alloc():
    pool = hetmem.Pool("host", "4MiB")
    return pool.alloc(4 * MIB), lambda timeout: pool.alloc(MIB, timeout=timeout)


def budget_lease():
    budget = hetmem.Budget("host", 100)
    return budget.lease("first", 100), lambda timeout: budget.lease("second", 1, timeout=timeout)


def cache_fetch():
    cache = hetmem.PrefixCache(1, 4096, [("host", 8192)])
    return cache.fetch([], blocks=2), lambda timeout: cache.fetch([], blocks=1, timeout=timeout)


def cache_lease_alloc():
    cache = hetmem.PrefixCache(1, 4096, [("host", 8192)])
    return cache.fetch([], blocks=2), lambda timeout: cache.fetch([]).alloc(1, timeout=timeout)


@pytest.fixture(params=[pool_alloc, budget_lease, cache_fetch, cache_lease_alloc])
def full(request):
    return request.param()


def test_a_wait_ends_with_a_memory_error_at_its_timeout(full):
    _holder, ask = full
    began = time.monotonic()
    with pytest.raises(MemoryError):
        ask(0.12)
    assert time.monotonic() - began >= 0.12


def test_another_thread_runs_during_a_wait_and_ends_it(full):
    holder, ask = full
    with pytest.raises(MemoryError):
        ask(0)
    threading.Timer(0.1, holder.release).start()
    ask(60)


def test_ctrl_c_ends_a_wait_and_leaves_no_request_behind(full, ctrl_c):
    holder, ask = full
    with ctrl_c():
        ask(60)
    holder.release()
    ask(0)


def test_a_signal_handler_that_returns_does_not_end_the_wait(full):
    holder, ask = full
    previous = signal.signal(signal.SIGALRM, lambda *_: holder.release())
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    try:
        ask(float("inf"))
    finally:
        signal.signal(signal.SIGALRM, previous)


def test_a_wait_for_events_ends_with_ctrl_c_or_when_the_cache_is_closed(ctrl_c):
    cache = hetmem.PrefixCache(1, 4096, [("host", 8192)], events=8)
    with ctrl_c():
        cache.events(timeout=60)
    threading.Timer(0.1, cache.close).start()
    with pytest.raises(ValueError, match="closed"):
        cache.events(timeout=60)


def test_a_store_opens_again_as_soon_as_a_cache_with_a_listener_is_closed(tmp_path):
    def listen(cache):
        with pytest.raises(ValueError, match="closed"):
            cache.events(None)

    with ThreadPoolExecutor() as threads:
        listeners = []
        for _ in range(4):
            store = (tmp_path, "1MiB", "model")
            with hetmem.PrefixCache(1, 4096, [("host", 8192)], store=store, events=8) as cache:
                listeners.append(threads.submit(listen, cache))
                time.sleep(0.02)
        for listener in listeners:
            listener.result()


def test_a_lease_is_released_at_once_while_another_thread_waits_to_grow_it():
    budget = hetmem.Budget("host", 100)
    lease, other = budget.lease("first", 20), budget.lease("second", 80)
    with ThreadPoolExecutor() as threads:
        growth = threads.submit(lease.grow, 60, timeout=60)
        time.sleep(0.1)
        lease.release()
        held = budget.held_bytes
        other.release()
        with pytest.raises(ValueError, match="released"):
            growth.result()
    assert (held, budget.held_bytes) == (80, 0)
