"""Device and pinned memory, with the driver's own calls in the place of another library."""

import ctypes
import os
import threading
from ctypes import byref, c_size_t, c_void_p

import numpy as np
import pytest

import hetmem

MIB = 1 << 20
DATA = np.random.default_rng(1).bytes(MIB)
GPUS = {resource.id for resource in hetmem.discover().resources if resource.kind == "device"}


def pool_on(backend, **options):
    if (gpu := backend.removeprefix("pinned:")) not in GPUS:
        assert "HETMEM_REQUIRE_GPUS" not in os.environ
        pytest.skip(f"there is no {gpu}")
    return hetmem.Pool(backend, **options)


class Driver:
    def __init__(self):
        self.library, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxSetCurrent", context)
        # It does not wait for the default stream, nor that for it.
        self.stream = c_void_p()
        self.call("cuStreamCreate", byref(self.stream), 1)

    def call(self, name, *arguments):
        assert getattr(self.library, name)(*arguments) == 0, name

    def fill(self, address, byte, size, stream):
        self.call("cuMemsetD8Async", c_void_p(address), byte, c_size_t(size), stream)


@pytest.fixture
def cuda():
    pool_on("cuda:0")
    driver = Driver()
    yield driver
    driver.call("cuCtxSynchronize")
    driver.call("cuStreamDestroy_v2", driver.stream)


def described(capsule):
    """The address and the device in a `dltensor` capsule."""
    signature = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    return c_void_p.from_address(tensor).value, tuple((ctypes.c_int32 * 2).from_address(tensor + 8))


@pytest.mark.parametrize(
    ("backend", "device"),
    [("cuda:0", (2, 0)), ("cuda:1", (2, 1)), ("rocm:0", (10, 0)), ("pinned:cuda:0", (1, 0))],
)
def test_bytes_go_in_and_out_and_dlpack_names_the_device(backend, device):
    buffer = pool_on(backend).alloc(MIB, zeroed=True)
    buffer.write(DATA[5:], offset=5)
    assert buffer.read() == bytes(5) + DATA[5:]
    assert buffer.__dlpack_device__() == device
    assert described(buffer.__dlpack__()) == (buffer.address, device)
    assert hasattr(buffer, "__cuda_array_interface__") == backend.startswith("cuda")
    if device == (1, 0):
        assert bytes(buffer) == np.from_dlpack(buffer).tobytes() == buffer.read()
    else:
        with pytest.raises(BufferError):
            memoryview(buffer)


def test_a_buffer_is_copied_between_vendors_and_to_disk():
    pools = [pool_on("cuda:0"), pool_on("cuda:1"), pool_on("rocm:0"), hetmem.Pool("disk")]
    source = DATA
    for pool in pools:
        buffer = pool.alloc(MIB)
        buffer.write(source)
        source = buffer
    assert source.read() == DATA


def test_the_cuda_array_interface_is_version_3(cuda):
    pool = pool_on("cuda:0")
    buffer = pool.alloc(100)
    interface = buffer.__cuda_array_interface__
    assert interface == {
        "version": 3,
        "shape": (100,),
        "typestr": "|u1",
        "data": (buffer.address, False),
        "strides": None,
        "stream": None,
    }
    cuda.fill(interface["data"][0], 7, 100, cuda.stream)
    assert buffer.read() == b"\7" * 100
    assert pool.alloc(0).__cuda_array_interface__["data"] == (0, False)
    with pytest.raises(ValueError, match="stream 0"):
        buffer.__dlpack__(stream=0)


def test_a_consumer_of_the_cuda_array_interface_keeps_the_memory_by_holding_the_buffer():
    pool = pool_on("cuda:0")
    with pool.alloc(MIB) as buffer:
        assert buffer.__cuda_array_interface__["shape"] == (MIB,)
    assert pool.stats().live_bytes == MIB
    del buffer
    assert pool.stats().live_bytes == 0


# Each hands a buffer to a consumer, and gives the address and the stream that the consumer uses.
CONSUMERS = {
    "address": lambda it, stream: (it.address, stream),
    "array interface": lambda it, stream: (it.__cuda_array_interface__["data"][0], stream),
    "dlpack": lambda it, stream: (described(it.__dlpack__(stream=stream.value))[0], stream),
    "dlpack, unordered": lambda it, stream: (described(it.__dlpack__(stream=-1))[0], stream),
    "dlpack, default stream": lambda it, _: (described(it.__dlpack__(stream=1))[0], None),
}


@pytest.mark.parametrize("consumer", CONSUMERS)
def test_memory_is_reused_only_behind_a_consumer_s_work(cuda, consumer):
    pool = pool_on("cuda:0", limit="2MiB")
    buffer = pool.alloc(2 * MIB)
    address, stream = CONSUMERS[consumer](buffer, cuda.stream)
    cuda.fill(address, 0xFF, MIB, stream)
    del buffer
    reused = pool.alloc(2 * MIB)
    reused.write(DATA)
    cuda.call("cuCtxSynchronize")
    assert reused.read(MIB) == DATA


def test_a_pinned_array_is_reused_only_behind_a_copy_on_the_default_stream(cuda):
    target = pool_on("cuda:0").alloc(2 * MIB)
    with hetmem.numpy.use(pool_on("pinned:cuda:0", limit="2MiB")):
        array = np.frombuffer(DATA * 2, np.uint8).copy()
        addresses = c_void_p(target.address), c_void_p(array.ctypes.data)
        cuda.call("cuMemcpyHtoDAsync_v2", *addresses, c_size_t(2 * MIB), None)
        del array
        np.zeros(2 * MIB, np.uint8)
    assert target.read() == DATA * 2


@pytest.mark.parametrize("size", [8, 4 * MIB])
def test_a_pinned_array_is_resized_only_behind_a_copy_on_the_default_stream(cuda, size):
    target = pool_on("cuda:0").alloc(MIB)
    with hetmem.numpy.use(pool_on("pinned:cuda:0")):
        array, neighbour = (np.frombuffer(DATA, np.uint8).copy() for _ in range(2))
        addresses = c_void_p(target.address), c_void_p(array.ctypes.data)
        cuda.call("cuMemcpyHtoDAsync_v2", *addresses, c_size_t(MIB), None)
        array.resize(size, refcheck=False)
        others = [np.zeros(MIB // 4, np.uint8) for _ in range(16)]
    assert target.read() == DATA == neighbour.tobytes()
    assert array[:8].tobytes() == DATA[:8] and not np.any(others)


def test_ctrl_c_ends_a_wait_for_a_gpu(cuda, ctrl_c):
    buffer = pool_on("cuda:0").alloc(8)
    may_end = threading.Event()
    stall = ctypes.CFUNCTYPE(None, c_void_p)(lambda _: may_end.wait(60))
    cuda.call("cuLaunchHostFunc", cuda.stream, stall, None)
    cuda.fill(buffer.address, 3, 8, cuda.stream)
    with ctrl_c():
        buffer.read()
    may_end.set()
    assert buffer.read() == b"\3" * 8


def test_a_kernel_s_blocks_are_published_behind_it_and_survive_demotion(cuda):
    cache = hetmem.PrefixCache(1, 4096, [("cuda:0", 8192), ("pinned", "1MiB")])
    for keys in [[1, 2], [3, 4]]:
        with cache.fetch(keys, blocks=2) as lease:
            for key, block in zip(keys, lease.block_ids, strict=True):
                address = cache.layer_address(0) + block * cache.block_stride
                cuda.fill(address, key, 4096, cuda.stream)
            lease.publish(keys)
    lease = cache.fetch([1, 2])
    assert [lease.block(at).read() for at in range(2)] == [b"\1" * 4096, b"\2" * 4096]
    assert lease.block(0).__cuda_array_interface__["data"][1] is True


def test_a_child_and_the_exit_leave_gpu_memory_alone(cuda, run_script):
    output = run_script("""
        import os, sys, hetmem, pytest
        buffers = [hetmem.Pool(name).alloc(4) for name in ["cuda:0", "pinned:cuda:0"]]
        capsules = [buffer.__dlpack__(stream=-1) for buffer in buffers]
        for buffer in buffers:
            buffer.write(b"ours")
        if os.fork() == 0:
            for use in [buffers[0].read, buffers[0].__dlpack__, lambda: memoryview(buffers[1])]:
                with pytest.raises(hetmem.Error, match="forked"):
                    use()
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]), [buffer.read() for buffer in buffers])
    """)
    assert output == "7 [b'ours', b'ours']\n"
