"""Forks, and the end of the interpreter, in both modes."""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest
import torch
from rig import TIMEOUT, filled, in_new_process, values

import hetmem
from hetmem.torch import install, mem_pool, stats

PROGRAM = """
import ctypes, threading, torch, hetmem, hetmem.torch
{setup}
source = torch.ones(256, 256).cuda()
with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=pool_id):
    output = source.clone().clone()
graph.replay()
source.record_stream(torch.cuda.Stream())
# A product makes PyTorch allocate a workspace of its own.
product = source @ source

# Some objects go during the last collection of cycles, and some never go.
cycle = [source.clone(), graph]
cycle.append(cycle)
ctypes.pythonapi.Py_IncRef(ctypes.py_object(source.clone()))
threading.Thread(target=lambda held=source.clone(): threading.Event().wait(), daemon=True).start()
print("done")
"""
SETUPS = {
    "install": "hetmem.torch.install(); pool_id = None",
    "mem_pool": """
made = hetmem.torch.mem_pool(hetmem.Pool("cuda:0"))
pool_id = made.id
with torch.cuda.use_mem_pool(made):
    kept = torch.ones(256).cuda()
    torch.empty(1 << 24, device="cuda")
""",
}
SETUPS["asleep"] = """
pool, pool_id = hetmem.Pool("cuda:0"), None
with torch.cuda.use_mem_pool(made := hetmem.torch.mem_pool(pool)):
    kept = torch.ones(256).cuda()
hetmem.torch.sleep(pool, offload=True)
"""


@pytest.mark.parametrize("mode", SETUPS)
def test_the_interpreter_ends_cleanly_with_live_tensors_and_graphs(mode):
    command = [sys.executable, "-c", PROGRAM.format(setup=SETUPS[mode])]
    ended = subprocess.run(command, check=False, capture_output=True, text=True, timeout=TIMEOUT)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "done\n", "")


@pytest.mark.parametrize("mode", ["install", "mem_pool"])
def test_a_child_can_drop_its_parents_tensors(mode):
    if mode == "install":
        install()
    made = mem_pool(hetmem.Pool("cuda:0")) if mode == "mem_pool" else None
    with torch.cuda.use_mem_pool(made) if made else nullcontext():
        tensors = [filled(3), made]
    del made

    def child():
        tensors.clear()
        with pytest.raises(RuntimeError, match="fork"):
            filled(1)
        if mode == "install":
            with pytest.raises(hetmem.Error, match="fork"):
                stats(0)

    in_new_process(child)
    assert values(tensors[0]) == {3}


def test_a_child_can_use_the_gpu_if_its_parent_has_only_installed():
    install(limit="50%")

    def child():
        tensor = filled(3, 1000)
        return values(tensor), stats().live_bytes

    assert in_new_process(child) == in_new_process(child) == ({3}, 1000)


def test_a_data_loaders_workers_leave_the_parents_tensors_alone():
    install()
    tensor = filled(3)
    rows = torch.arange(8)
    loader = torch.utils.data.DataLoader(
        rows.tolist(), 4, num_workers=1, collate_fn=lambda batch: (os.getpid(), batch)
    )
    workers, batches = zip(*loader, strict=True)
    assert os.getpid() not in workers
    assert torch.equal(torch.tensor(batches).cuda().cpu().flatten(), rows)
    assert values(tensor) == {3}
