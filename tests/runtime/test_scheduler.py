"""Threads on a machine, or in a process, that they share with others."""

from programs import needs_threads, run

pytestmark = needs_threads


def test_workers_that_never_run_hold_nobody_up():
    run("""
        import ctypes, signal
        import convdrop as cd
        cd.set_num_threads(4)
        expected = work()

        def asleep(tid):
            return open(f"/proc/self/task/{tid}/stat").read().rpartition(")")[2].split()[0] == "S"

        until(lambda: len(tids()) >= 4)
        workers = tids() - {os.getpid()}
        until(lambda: all(map(asleep, workers)), os.sched_yield)
        # The handler never returns.
        libc = ctypes.CDLL(None)
        libc.signal(signal.SIGUSR1, libc.pause)
        for tid in workers:
            assert libc.tgkill(os.getpid(), tid, signal.SIGUSR1) == 0
        assert {work() for _ in range(20)} == {expected}
    """)


def test_threads_start_for_large_work_and_end_when_idle():
    run("""
        import convdrop as cd
        cd.set_num_threads(3)
        x = cd.randn(1, 4, 8, 8, requires_grad=True)
        y = cd.nn.functional.conv2d(x, cd.randn(4, 4, 3, 3))
        cd.nn.functional.max_pool2d(cd.nn.functional.dropout(y.relu()), 2).sum().backward()
        assert len(tids()) == 1
        expected = work()
        until(lambda: len(tids()) == 4)
        until(lambda: len(tids()) < 4, lambda: time.sleep(0.05))
        until_workers_help()
        assert work() == expected
    """)


def test_python_threads_share_one_team():
    run("""
        import convdrop as cd
        cd.set_num_threads(4)
        expected, found, counts = work(), [], []
        finished = threading.Barrier(6, lambda: counts.append(len(tids())))

        def call():
            found.extend([work() for _ in range(10)])
            finished.wait()

        callers = [threading.Thread(target=call) for _ in range(6)]
        for caller in callers:
            caller.start()
        for caller in callers:
            caller.join()
        assert found == [expected] * 60
        assert counts[0] <= 1 + 6 + 4, counts
    """)


def test_taking_turns_with_pytorch_starts_no_threads():
    run("""
        import convdrop as cd
        import torch
        expected = work()
        for theirs, ours in [(2, 4), (4, 2), (3, 3), (2, 2)]:
            torch.set_num_threads(theirs)
            cd.set_num_threads(ours)
            before, seen = tids(), set()
            for _ in range(40):
                torch_work()
                seen |= tids()
                assert work() == expected
                seen |= tids()
            # One pool and one team, and the team again if the machine was busy now and then.
            assert len(seen - before) <= theirs + 2 * (ours + 2), (theirs, ours, len(seen - before))
    """)


def test_pytorchs_pool_is_borrowed_left_while_it_stalls_and_taken_up_again():
    run("""
        import convdrop as cd
        import torch
        from convdrop._native.scheduler import statistics
        torch.set_num_threads(2)
        cd.set_num_threads(2)
        torch_work()
        before, expected = tids(), work(1)
        cd.set_num_threads(2)
        until(lambda: tids() == before and statistics()[0], lambda: (cd.set_num_threads(2), work(1)))

        def check():
            assert work(1) == expected

        # On one CPU, each thread keeps the other from running.
        cpus = os.sched_getaffinity(0)
        for tid in before:
            os.sched_setaffinity(tid, [min(cpus)])
        until(lambda: statistics()[1] == 1, check)
        for tid in before:
            os.sched_setaffinity(tid, cpus)
        until(lambda: statistics()[1] == 2, check)
        until_workers_help()
    """)
