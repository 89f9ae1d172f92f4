"""Forks, and the end of the interpreter."""


def test_a_child_reads_host_buffers_makes_its_own_pools_and_harms_nothing(run_script, tmp_path):
    output = run_script(f"""
        import os, sys, hetmem, pytest
        budget = hetmem.Budget("host", "64MiB")
        pool, disk = hetmem.Pool("host", budget=budget), hetmem.Pool("disk")
        buffer, on_disk, lease = pool.alloc(6), disk.alloc(6), budget.lease("sort", 1)
        store = ({str(tmp_path)!r}, "1MiB", "model")
        cache = hetmem.PrefixCache(1, 4096, [("host", 8192)], store=store)
        blocks = cache.fetch([], blocks=1)
        for each in [buffer, on_disk, blocks.block(0)]:
            each.write(b"parent")
        del each
        if os.fork() == 0:
            assert bytes(buffer) == b"parent"
            buffer.write(b"child!")
            for use in [
                lambda: pool.alloc(1), pool.stats, pool.trim, on_disk.read, budget.holders,
                lambda: lease.grow(1), cache.flush, lambda: blocks.publish([1]),
                lambda: hetmem.Pool("host", budget=budget),
            ]:
                with pytest.raises(hetmem.Error, match="forked"):
                    use()
            assert hetmem.Pool("host").alloc(4, zeroed=True, timeout=5).read() == bytes(4)
            sys.exit(7)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        blocks.publish([1])
        cache.flush()
        print(buffer.read(), on_disk.read(), blocks.block(0).read(6), lease.nbytes)
    """)
    assert output == "7\nb'parent' b'parent' b'parent' 1\n"


def test_workers_forked_inside_numpy_use_can_make_arrays(run_script):
    output = run_script("""
        import multiprocessing, numpy as np, hetmem
        def work(n):
            global shared
            grown = np.zeros(1)
            grown.resize(100_000, refcheck=False)
            total, shared = (shared * n + grown).sum(), None
            return int(total)
        with hetmem.numpy.use(hetmem.Pool("host")):
            shared = np.ones(100_000)
            with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as workers:
                print(workers.map(work, range(4), 1), shared.sum())
    """)
    assert output == "[0, 100000, 200000, 300000] 100000.0\n"


def test_forks_beside_busy_threads_do_not_hang(run_script):
    output = run_script("""
        import os, threading, hetmem
        pool = hetmem.Pool("host", budget=hetmem.Budget("host", "8MiB"))
        def churn():
            while True:
                pool.alloc(6 << 20, timeout=None).write(b"x")
                pool.trim()
        held = pool.alloc(1)
        for _ in range(2):
            threading.Thread(target=churn, daemon=True).start()
        statuses = set()
        for _ in range(30):
            if os.fork() == 0:
                held.release()
                os._exit(hetmem.Pool("host").alloc(7, timeout=None).nbytes)
            statuses.add(os.waitstatus_to_exitcode(os.wait()[1]))
        print(statuses)
    """)
    assert output == "{7}\n"


def test_the_interpreter_exits_with_everything_alive_and_threads_waiting(run_script, tmp_path):
    output = run_script(f"""
        import atexit, threading, time, numpy as np, hetmem
        pool, budget = hetmem.Pool("host", "8MiB"), hetmem.Budget("host", 1)
        store = ({str(tmp_path)!r}, "1MiB", "model")
        cache = hetmem.PrefixCache(1, 4096, [("host", 8192)], store=store, events=1)
        buffer = pool.alloc(4 << 20)
        cycle = [np.from_dlpack(buffer), memoryview(buffer), buffer.__dlpack__()]
        cycle += [cycle, budget.lease("all", 1), cache.fetch([], blocks=2).block(0)]
        hetmem.numpy.use(pool).__enter__()
        array = np.ones(1000)
        for wait in [
            lambda: pool.alloc(6 << 20, timeout=None),
            lambda: budget.lease("more", 1, timeout=None),
            lambda: cache.fetch([], blocks=1, timeout=None),
            lambda: cache.events(None),
        ]:
            threading.Thread(target=wait, daemon=True).start()
        class Slow:
            # The waiting threads ask for the GIL while the interpreter is being taken down.
            def __del__(self, sleep=time.sleep):
                sleep(0.3)
        time.slow = Slow()
        time.sleep(0.1)
        atexit.register(lambda: print(buffer.nbytes))
    """)
    assert output == f"{4 << 20}\n"
