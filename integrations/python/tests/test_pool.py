import gc
import json
import threading

import pytest

import hetmem

MIB = 1 << 20


def test_memory_is_counted_reused_and_trimmed():
    pool = hetmem.Pool("host")
    buffer = pool.alloc(4 * MIB)
    address = buffer.address
    assert (buffer.nbytes, pool.stats().live_bytes) == (4 * MIB, 4 * MIB)
    del buffer
    assert pool.stats().live_bytes == 0
    assert pool.alloc(4 * MIB).address == address
    reserved = pool.stats().reserved_bytes
    assert pool.trim() == reserved >= 4 * MIB
    assert repr(pool.stats()) == (
        f"PoolStats(live_bytes=0, idle_bytes=0, reserved_bytes=0, peak_reserved_bytes={reserved})"
    )


@pytest.mark.parametrize("limit", [8 * MIB, "8MiB"])
def test_passing_the_limit_is_a_memory_error_that_names_it(limit):
    pool = hetmem.Pool("host", limit)
    held = pool.alloc(6 * MIB)
    with pytest.raises(MemoryError, match="limit is 8 MiB"):
        pool.alloc(4 * MIB)
    held.release()
    assert pool.alloc(8 * MIB).nbytes == 8 * MIB


@pytest.mark.parametrize("nbytes", [1 << 55, 1 << 62, (1 << 64) - 1])
def test_a_size_that_no_machine_has_is_a_memory_error(nbytes):
    with pytest.raises(MemoryError):
        hetmem.Pool("host").alloc(nbytes)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: hetmem.Pool("tape"), ValueError, "tape.*expected host"),
        (lambda: hetmem.Pool("host", "lots"), ValueError, "lots"),
        (lambda: hetmem.Pool("host", -1), ValueError, "from 0"),
        (lambda: hetmem.Pool("host", 0.5), TypeError, "float"),
        (lambda: hetmem.Pool("cuda:99"), (hetmem.Error, ValueError), "(?i)cuda"),
        (lambda: hetmem.Pool("disk", dir="/no/such/folder"), FileNotFoundError, "/no/such/folder"),
        (lambda: hetmem.Pool("host").alloc(-1), ValueError, "from 0"),
        (lambda: hetmem.Pool("host").alloc(1, timeout=-1), ValueError, "timeout"),
        (lambda: hetmem.Pool("host").alloc(1, timeout=float("nan")), ValueError, "timeout"),
        (lambda: hetmem.Pool("host").snapshot(), ValueError, "track=True"),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, words):
    with pytest.raises(error, match=words):
        call()


def test_zeroed_memory_is_zero_when_it_is_reused():
    pool = hetmem.Pool("host")
    pool.alloc(MIB).write(b"\xff" * MIB)
    assert pool.alloc(MIB, zeroed=True).read() == bytes(MIB)


def test_a_buffer_outlives_its_pool():
    buffer = hetmem.Pool("host").alloc(5)
    gc.collect()
    buffer.write(b"hello")
    assert buffer.read() == b"hello"


def test_threads_never_get_the_same_memory():
    pool, wrong = hetmem.Pool("host", "64MiB"), []

    def work(byte):
        for size in range(1, 300_000, 1499):
            with pool.alloc(size, timeout=None) as buffer:
                buffer.write(bytes([byte]) * size)
                wrong.append(buffer.read() != bytes([byte]) * size)

    threads = [threading.Thread(target=work, args=[byte]) for byte in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == [False] * 4 * 201
    assert pool.stats().live_bytes == 0


def test_a_configuration_is_applied_and_its_errors_name_the_field():
    pool = hetmem.Pool.from_config({"backend": "host", "pool": {"initial": "8MiB", "limit": None}})
    assert pool.stats().reserved_bytes == 8 * MIB
    with pytest.raises(ValueError, match=r"pool\.initial"):
        hetmem.Pool.from_config({"backend": "host", "pool": {"initial": "some"}})
    with pytest.raises(ValueError, match="tiers"):
        hetmem.Pool.from_config({"backend": "host", "tiers": [{"backend": "disk"}]})


def test_the_snapshot_and_the_report_show_the_holders(tmp_path):
    pool = hetmem.Pool("host", track=True)
    held = pool.alloc(MIB, label="<weights>")
    snapshot = json.loads(json.dumps(pool.snapshot()))
    assert snapshot["labels"]["<weights>"]["live_bytes"] == MIB
    assert [block["address"] for block in snapshot["blocks"]] == [held.address]
    pool.write_report(tmp_path / "page.html")
    assert "&lt;weights&gt;" in (tmp_path / "page.html").read_text()
    with pytest.raises(FileNotFoundError, match="missing"):
        pool.write_report(tmp_path / "missing" / "page.html")


def test_a_trace_is_recorded(tmp_path):
    trace = tmp_path / "trace.csv"
    pool = hetmem.Pool.from_config({"backend": "host", "tracker": {"record_to": str(trace)}})
    with pool.alloc(4096, label="weights"):
        pool.flush_trace()
        assert trace.read_text().splitlines()[1:] == ["alloc,1,4096,weights,"]


def test_discovery_lists_the_host_and_the_disk(tmp_path):
    found = {resource.id: resource for resource in hetmem.discover(dir=tmp_path).resources}
    assert found["host"].kind == "host"
    assert 0 < found["host"].available_bytes <= found["host"].total_bytes
    assert (found["disk"].kind, found["disk"].name) == ("disk", str(tmp_path))
