"""Times allocating and freeing from Python, beside NumPy's own allocator."""

import contextlib
import statistics
import time
import timeit
from typing import NamedTuple

import numpy

import hetmem

ROUNDS = 41
ROUND_SECONDS = 0.01


class Row(NamedTuple):
    work: str
    ours: str
    peer: str
    numpy_uses_pool: bool = False


USUAL = "numpy.empty(1 << 20, numpy.uint8)"
# With the function and the element type looked up in advance.
EMPTY = "empty(1 << 20, uint8)"
ROWS = [
    Row("`pool.alloc` of 1 MiB, both calls as usually written", "pool.alloc(1 << 20)", USUAL),
    Row("The same, with every name looked up in advance", "alloc(1 << 20)", EMPTY),
    Row("The same, with the pool under a budget", "budgeted_alloc(1 << 20)", EMPTY),
    Row("`numpy.empty` of 1 MiB from a pool", EMPTY, EMPTY, True),
    Row("`numpy.empty` of 64 B from a pool", "empty(64, uint8)", "empty(64, uint8)", True),
    Row("`a + a` of 64 MiB from a pool", "large + large", "large + large", True),
]


def main() -> None:
    pool = hetmem.Pool("host")
    names = {
        "pool": pool,
        "alloc": pool.alloc,
        "budgeted_alloc": hetmem.Pool("host", budget=hetmem.Budget("host", "1GiB")).alloc,
        "numpy": numpy,
        "empty": numpy.empty,
        "uint8": numpy.dtype(numpy.uint8),
        "large": numpy.ones(8 << 20),
    }

    def seconds(statement: str, count: int, numpy_uses_pool: bool = False) -> float:
        with hetmem.numpy.use(pool) if numpy_uses_pool else contextlib.nullcontext():
            timer = timeit.Timer(statement, timer=time.process_time, globals=names)
            return timer.timeit(count) / count

    print("| Work | Ours | NumPy's own | Ratio (quartiles) |\n|---|--:|--:|---|")
    for row in ROWS:
        seconds(row.ours, 10, row.numpy_uses_pool)
        seconds(row.peer, 10)
        count = max(1, round(ROUND_SECONDS / seconds(row.peer, 10)))
        rounds = [
            (seconds(row.ours, count, row.numpy_uses_pool), seconds(row.peer, count))
            for _ in range(ROUNDS)
        ]
        ours, peer = (statistics.median(side) * 1e9 for side in zip(*rounds, strict=True))
        low, middle, high = statistics.quantiles(peer / ours for ours, peer in rounds)
        ratio = f"{middle:.2f}× as fast ({low:.2f}–{high:.2f})"
        print(f"| {row.work} | {ours:,.0f} ns | {peer:,.0f} ns | {ratio} |")


if __name__ == "__main__":
    main()
