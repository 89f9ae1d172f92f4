"""Training on hetmem, beside PyTorch's own allocator. Speed and memory are printed, not judged."""

import functools
import itertools
import random
import statistics
import time
from contextlib import ExitStack

import pytest
import torch
from rig import MIB, in_new_process, is_simulated

import hetmem
import hetmem.torch

ALLOCATORS = ["pytorch", "install", "mem_pool"]
WIDTH, MOST_ROWS, WARM_UP = 512, 4096, 3
ROUNDS, STEPS = (1, 10) if is_simulated() else (5, 200)


def train(workload, allocator):
    """Returns the last weights, the seconds of a step and the most bytes that were reserved."""
    with ExitStack() as stack:
        if allocator == "install":
            hetmem.torch.install()
        elif allocator == "mem_pool":
            pool = hetmem.Pool("cuda:0")
            stack.enter_context(torch.cuda.use_mem_pool(hetmem.torch.mem_pool(pool)))
        torch.manual_seed(0)
        nn = torch.nn
        model = nn.Sequential()
        for _ in range(4):
            model.extend([nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH)])
            model.extend([nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)])
        model.cuda()
        inputs, targets = torch.randn(2, MOST_ROWS, WIDTH).cuda()

        def step(rows):
            model.zero_grad()
            nn.functional.mse_loss(model(inputs[:rows]), targets[:rows]).backward()
            with torch.no_grad():
                for parameter in model.parameters():
                    parameter -= 0.1 * parameter.grad

        next_step = workload(step)
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(STEPS):
            next_step()
        torch.cuda.synchronize()
        seconds = (time.perf_counter() - began) / STEPS

    if allocator == "install":
        reserved = hetmem.torch.stats().peak_reserved_bytes
    else:
        reserved = torch.cuda.max_memory_reserved()
    return model[1].weight.detach().cpu().numpy(), seconds, reserved


def loop(step):
    """Batches of many sizes, which is what fragments an allocator."""
    sizes = random.Random(0)
    for _ in range(WARM_UP):
        step(sizes.randint(64, MOST_ROWS))
    return lambda: step(sizes.randint(64, MOST_ROWS))


def graph(step):
    """A whole step in one CUDA graph, captured as PyTorch's manual describes."""
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(WARM_UP):
            step(MOST_ROWS)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(captured := torch.cuda.CUDAGraph()):
        step(MOST_ROWS)
    return captured.replay


@pytest.mark.parametrize("workload", [loop, graph])
def test_training_gives_the_same_weights_as_with_pytorchs_allocator(workload):
    runs = {allocator: [] for allocator in ALLOCATORS}
    for allocator in ALLOCATORS * ROUNDS:
        runs[allocator].append(in_new_process(functools.partial(train, workload, allocator)))

    table = [f"\n{workload.__name__}, {STEPS} steps, the median of {ROUNDS} runs:"]
    for allocator, results in runs.items():
        _, seconds, reserved = zip(*results, strict=True)
        table.append(
            f"  {allocator:<9}{statistics.median(seconds) * 1e3:8.3f} ms a step"
            f" ({min(seconds) * 1e3:.3f} to {max(seconds) * 1e3:.3f})"
            f"{statistics.median(reserved) / MIB:8.0f} MiB reserved at most"
        )
    if is_simulated():
        pytest.skip("its allocations and graphs ran, but a comparison needs a real GPU's kernels")
    print(*table, sep="\n", flush=True)
    expected = runs["pytorch"][0][0]
    for weights, _, _ in itertools.chain(*runs.values()):
        torch.testing.assert_close(weights, expected)
