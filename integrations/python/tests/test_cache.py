import hashlib
import hmac
import struct

import numpy as np
import pytest

import hetmem

LAYERS, LAYER = 2, 4096
BLOCK = LAYERS * LAYER
KEYS = hetmem.KeyHasher("secret").keys(range(64), 16)


def make(blocks=8, **options):
    return hetmem.PrefixCache(LAYERS, LAYER, [("host", blocks * BLOCK)], **options)


def serve(cache, keys):
    """Checks the cached blocks, fills the others, and returns how many were cached."""
    with cache.fetch(keys, blocks=len(keys)) as lease:
        cached = lease.published
        for position, key in enumerate(keys):
            for layer in range(LAYERS):
                content = bytes([(key + layer) % 256]) * LAYER
                if position < cached:
                    assert lease.block(position, layer).read() == content
                else:
                    lease.block(position, layer).write(content)
        lease.publish(keys)
    return cached


def test_keys_are_the_documented_hmac():
    digest = hmac.digest(b"secret", b"\0" + struct.pack("<16I", *range(16)), hashlib.sha256)
    assert (len(KEYS), KEYS[0]) == (4, int.from_bytes(digest[:16], "little"))
    assert hetmem.KeyHasher(b"secret").keys(np.arange(70), 16) == KEYS


@pytest.mark.parametrize("layout", ["by_block", "by_layer"])
def test_a_later_request_gets_the_published_prefix(layout):
    cache = make(layout=layout)
    assert [serve(cache, KEYS[:2]), cache.lookup(KEYS), serve(cache, KEYS)] == [0, 2, 2]
    stats = cache.stats()
    assert (stats.blocks, stats.hits, stats.misses, stats.leased_blocks) == (4, 2, 4, 0)
    lease = cache.fetch(KEYS)
    address = cache.layer_address(1) + lease.block_ids[3] * cache.block_stride
    assert lease.block(3, 1).address == address


def test_blocks_come_back_from_a_lower_tier_which_a_budget_counts(tmp_path):
    budget = hetmem.Budget("disk", "1MiB", dir=tmp_path)
    tiers = [("host", 4 * BLOCK), ("disk", "256KiB", budget)]
    cache = hetmem.PrefixCache(LAYERS, LAYER, tiers, dir=tmp_path, policy="lru")
    assert [serve(cache, keys) for keys in [KEYS, [1, 2, 3, 4], KEYS]] == [0, 0, 4]
    cache.settle()
    assert (cache.stats().tiers[1].hits, budget.held_bytes) == (4, 256 << 10)


@pytest.mark.parametrize("size", ["1MiB", "0.01%"])
def test_a_store_is_opened_again_only_with_its_fingerprint(tmp_path, size):
    with make(store=(tmp_path / "kv", size, "model")) as cache:
        serve(cache, KEYS)
        cache.flush()
        with pytest.raises(hetmem.Error):
            make(store=(tmp_path / "kv", size, "model"))
    with pytest.raises(ValueError, match="closed"):
        cache.lookup(KEYS)
    with pytest.raises(ValueError, match="fingerprint"):
        make(store=(tmp_path / "kv", size, "another"))
    cache = make(store=(tmp_path / "kv", size, b"model"))
    assert (cache.stats().recovered_blocks, serve(cache, KEYS)) == (4, 4)


def test_a_published_block_cannot_be_written_by_any_route():
    cache = make()
    serve(cache, KEYS)
    block = cache.fetch(KEYS).block(0)
    assert block.readonly and memoryview(block).readonly
    assert not np.from_dlpack(block).flags.writeable
    with pytest.raises(ValueError, match="read-only"):
        block.write(b"x")
    with pytest.raises(BufferError, match="read-only"):
        block.__dlpack__()


@pytest.mark.parametrize("view", [np.frombuffer, lambda it: np.ndarray(1, buffer=it)])
def test_a_block_is_not_published_while_an_array_can_write_it(view):
    cache = make()
    lease = cache.fetch([])
    lease.alloc(1)
    with lease.block(0) as block:
        array = view(block)
    del block
    with pytest.raises(ValueError, match="writable view"):
        lease.publish(KEYS[:1])
    del array
    lease.publish(KEYS[:1])
    assert cache.lookup(KEYS) == 1


def test_a_view_keeps_its_block_after_the_lease_and_the_cache_have_ended():
    with make(blocks=4) as cache:
        serve(cache, KEYS)
        view = memoryview(cache.fetch(KEYS).block(0, 0))
        with pytest.raises(MemoryError, match="leases hold 4"):
            cache.fetch([], blocks=1)
    assert bytes(view) == bytes([KEYS[0] % 256]) * LAYER


def test_events_follow_the_blocks_and_a_full_queue_ends_with_a_gap():
    cache = make(events=3)
    serve(cache, KEYS)
    events = cache.events()
    assert [(it.kind, it.key, it.parent, it.lost) for it in events[1:]] == [
        ("stored", KEYS[1], KEYS[0], 0),
        ("stored", KEYS[2], KEYS[1], 0),
        ("gap", None, None, 1),
    ]
    assert cache.events(timeout=0.01) == []
    assert [event.key for event in cache.resync_events()] == KEYS


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: hetmem.PrefixCache(1, 1, []), "needs a tier"),
        (lambda: hetmem.PrefixCache(1, 1, ["host"]), "a tier is"),
        (lambda: hetmem.PrefixCache(0, 1, [("host", 8)]), "0 layers"),
        (lambda: make(layout="diagonal"), "by_block"),
        (lambda: make(policy="random"), "adaptive"),
        (lambda: make().events(), "queue"),
        (lambda: make().layer_address(2), "no layer 2"),
        (lambda: make().fetch([], blocks=1).block(1), "not at 1"),
        (lambda: make().fetch([], blocks=1).publish(KEYS), "4 keys for 1"),
        (lambda: hetmem.KeyHasher("").keys([1], 0), "positive"),
        (lambda: hetmem.KeyHasher("").keys([1, -100], 1), r"item 1 is -100.*2\*\*32 - 1"),
        (lambda: make().lookup([-1]), r"item 0 is -1.*2\*\*128 - 1"),
        (lambda: make().fetch([1 << 128]), "item 0"),
        (lambda: make().fetch([], blocks=1).publish([-1]), "item 0"),
        (lambda: make(events=-1), "a count"),
    ],
)
def test_bad_input_gets_a_clear_error(call, words):
    with pytest.raises(ValueError, match=words):
        call()


def test_a_sequence_too_long_for_memory_raises(run_script):
    run_script("""
        import hetmem, pytest
        with pytest.raises(MemoryError):
            hetmem.KeyHasher("").keys(range(1 << 60), 16)
    """)


@pytest.mark.parametrize("keys", [{1, 2}, {1: 2}, "12", 1, [1.0]])
def test_keys_must_be_a_sequence_of_integers(keys):
    with pytest.raises(TypeError):
        make().lookup(keys)


def test_a_tier_s_budget_can_be_none():
    assert serve(hetmem.PrefixCache(LAYERS, LAYER, [("host", "1MiB", None)]), KEYS) == 0


def test_a_tier_under_a_budget_on_other_memory_is_refused():
    with pytest.raises(ValueError, match="cannot limit host"):
        hetmem.PrefixCache(LAYERS, LAYER, [("host", "1MiB", hetmem.Budget("disk", "8MiB"))])
