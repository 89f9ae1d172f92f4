import ctypes
import io

import numpy as np
import pytest

import hetmem


class Legacy:
    """A producer from before DLPack 1.0, to which NumPy falls back."""

    def __init__(self, buffer):
        self.buffer = buffer

    def __dlpack__(self, stream=None):
        return self.buffer.__dlpack__(stream=stream)


VIEWS = {
    "memoryview": memoryview,
    "frombuffer": lambda buffer: np.frombuffer(buffer, np.uint8),
    "ndarray of a memoryview": lambda buffer: np.ndarray(len(buffer), "u1", memoryview(buffer)),
    "dlpack": np.from_dlpack,
    "legacy dlpack": lambda buffer: np.from_dlpack(Legacy(buffer)),
}


@pytest.fixture
def pool():
    return hetmem.Pool("host")


@pytest.mark.parametrize("kind", VIEWS)
def test_a_view_shares_the_bytes_and_keeps_them_alive(pool, kind):
    buffer = pool.alloc(4096)
    view = VIEWS[kind](buffer)
    buffer.write(b"abc", offset=7)
    buffer.release()
    assert pool.stats().live_bytes == 4096
    assert (len(view), bytes(view[7:10])) == (4096, b"abc")
    del view
    assert pool.stats().live_bytes == 0


def test_an_array_that_holds_only_the_buffer_keeps_the_bytes_alive(pool):
    with pool.alloc(4096) as buffer:
        array = np.ndarray(4096, np.uint8, buffer)
    del buffer
    assert pool.stats().live_bytes == array.nbytes
    del array
    assert pool.stats().live_bytes == 0


@pytest.mark.parametrize("kind", ["memoryview", "frombuffer", "dlpack"])
def test_a_view_can_be_written(pool, kind):
    buffer = pool.alloc(2, zeroed=True)
    VIEWS[kind](buffer)[1] = 9
    assert buffer.read() == b"\0\x09"


@pytest.mark.parametrize("kind", VIEWS)
def test_an_empty_buffer_has_empty_views(pool, kind):
    assert len(VIEWS[kind](pool.alloc(0))) == 0


@pytest.mark.parametrize(
    ("max_version", "name"),
    [(None, "dltensor"), ((0, 8), "dltensor"), ((1, 0), "dltensor_versioned")],
)
def test_a_capsule_that_nobody_takes_frees_the_memory(pool, max_version, name):
    capsule = pool.alloc(4096).__dlpack__(max_version=max_version)
    assert f'"{name}"' in repr(capsule)
    assert pool.stats().live_bytes == 4096
    del capsule
    assert pool.stats().live_bytes == 0


def test_dlpack_refuses_what_it_cannot_do_in_place(pool):
    buffer = pool.alloc(8)
    assert buffer.__dlpack_device__() == (1, 0)
    for arguments in [{"copy": True}, {"dl_device": (2, 0)}]:
        with pytest.raises(BufferError, match="in place"):
            buffer.__dlpack__(**arguments)
    with pytest.raises(ValueError, match="stream"):
        buffer.__dlpack__(stream=1)
    assert not hasattr(buffer, "__cuda_array_interface__")


def test_the_standard_library_reads_into_a_buffer(pool):
    buffer = pool.alloc(5)
    assert io.BytesIO(b"hello").readinto(buffer) == 5
    assert ctypes.string_at(buffer.address, 5) == bytes(buffer) == b"hello"


def test_a_released_buffer_refuses_every_use(pool):
    with pool.alloc(8) as buffer:
        pass
    buffer.release()
    for use in [len, memoryview, np.from_dlpack, hetmem.Buffer.read, lambda it: it.write(b"")]:
        with pytest.raises(ValueError, match="released"):
            use(buffer)


def test_a_range_outside_the_buffer_is_refused_and_nothing_is_written(pool):
    buffer = pool.alloc(8, zeroed=True)
    for use in [
        lambda: buffer.write(b"123", offset=6),
        lambda: buffer.read(9),
        lambda: buffer.read(offset=9),
        lambda: buffer.read(2, offset=(1 << 64) - 1),
    ]:
        with pytest.raises(ValueError, match="outside"):
            use()
    with pytest.raises(BufferError, match="contiguous"):
        buffer.write(np.ones(8, np.uint8)[::2])
    assert buffer.read() == bytes(8)


def test_writing_takes_any_element_type_and_an_overlapping_source(pool):
    values = np.arange(1 << 20, dtype=np.float32)
    buffer = pool.alloc(values.nbytes + 4)
    buffer.write(values.reshape(1024, -1))
    buffer.write(memoryview(buffer)[:-4], offset=4)
    assert buffer.read(offset=4) == values.tobytes()
    buffer.write(np.array(7, np.float32))
    assert np.frombuffer(buffer, np.float32)[0] == 7


def test_a_buffer_on_disk_is_copied_but_has_no_views(tmp_path):
    disk = hetmem.Pool("disk", dir=tmp_path)
    data = np.random.default_rng(1).bytes(100_001)
    first, second = disk.alloc(len(data)), disk.alloc(len(data) + 3)
    first.write(data)
    first.write(first)
    second.write(first, offset=3)
    assert second.read(offset=3) == data
    for view in [memoryview, np.from_dlpack]:
        with pytest.raises(BufferError, match="`read` and `write`"):
            view(first)
