"""What the tests share. They move data only by copies, since no kernel runs on simulated GPUs."""

import ctypes
import multiprocessing
import os
import traceback

import pytest
import torch

MIB = 1 << 20
TIMEOUT = int(os.environ.get("GPU_SUITE_TIMEOUT", "300"))

# OpenMP hangs in a fork of a process that has used its threads.
torch.set_num_threads(1)


def is_simulated():
    return "MEMORY_SIM_REPORT" in os.environ


def in_new_process(function):
    """Returns what `function` does in a fork. That saves importing PyTorch again."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def run():
        # PyTorch makes its thread pool anew after a fork, and aborts if two of autograd's threads
        # race to do that.
        torch.set_num_threads(1)
        try:
            sender.send(("returned", function()))
        except pytest.skip.Exception as skip:
            sender.send(("skipped", skip.msg))
        except BaseException:  # noqa: BLE001 - The parent reports it.
            sender.send(("raised", traceback.format_exc()))

    child = context.Process(target=run)
    child.start()
    sender.close()
    try:
        assert receiver.poll(TIMEOUT), f"it took more than {TIMEOUT} s"
        kind, value = receiver.recv()
        child.join(TIMEOUT)
    except EOFError:
        child.join()
        kind, value = "raised", f"the process ended with {child.exitcode}"
    finally:
        child.kill()
    if kind == "skipped":
        pytest.skip(value)
    if kind == "raised":
        pytest.fail(value, pytrace=False)
    return value


def need_two_devices():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two devices")


def empty(nbytes=MIB, device="cuda"):
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def filled(value, nbytes=MIB, device="cuda"):
    return torch.full((nbytes,), value, dtype=torch.uint8).to(device)


def values(tensor):
    return set(tensor.cpu().unique().tolist())


def delay():
    """Holds the current stream back, as the simulated driver does until something waits for it."""
    torch.cuda._sleep(200_000_000)


def copy_slowly(target, source):
    delay()
    target.copy_(source, non_blocking=True)


def overwrite_free_memory(zeros, count=8):
    """Takes what the allocator hands out on a new stream, and clears it. Returns the addresses."""
    with torch.cuda.stream(torch.cuda.Stream()):
        taken = [torch.empty_like(zeros).copy_(zeros) for _ in range(count)]
        torch.cuda.current_stream().synchronize()
    return {tensor.data_ptr() for tensor in taken}


def add_one(tensor, device):
    """Launches the simulated driver's one kernel on `device`. It adds one to each 32-bit word."""
    driver, pointer = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p
    module, kernel = pointer(), pointer()
    data, words = pointer(tensor.data_ptr()), ctypes.c_uint(tensor.nbytes // 4)
    arguments = (pointer * 2)(ctypes.addressof(data), ctypes.addressof(words))
    torch.cuda.synchronize(tensor.device)
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        assert driver.cuModuleLoadData(ctypes.byref(module), b"any") == 0
        assert driver.cuModuleGetFunction(ctypes.byref(kernel), module, b"add_one") == 0
        assert driver.cuLaunchKernel(kernel, words, 1, 1, 1, 1, 1, 0, None, arguments, None) == 0
        torch.cuda.synchronize()


def need_simulated_driver():
    if not is_simulated():
        pytest.skip("it needs the simulated driver")
