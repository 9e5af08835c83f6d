"""A long program keeps PyTorch's pool in one parallel region, and leaves it however the program ends."""

from programs import needs_threads, run

pytestmark = needs_threads

SETUP = """
        import ctypes, signal
        import convdrop as cd
        import torch
        from convdrop._native import torch_pool
        from convdrop._native.program import Program
        from convdrop._native.scheduler import statistics
        from convdrop._native.step import PythonStep
        torch.set_num_threads(2)
        torch_work()
        in_parallel, seen = ctypes.CDLL(torch_pool.__file__).omp_in_parallel, []

        def long_program(step):
            return Program([(step, [])] * 20)

        def hidden(function):
            "A step that takes the GIL, as a convolution's fallback does, but is no PythonStep."
            return Program([(PythonStep(function, 0), [])])

        def until_in_region(call):
            "Setting the threads undoes what the governor has learnt on a busy machine."
            seen.clear()
            until(lambda: any(seen), lambda: (cd.set_num_threads(2), call()))
"""


def test_steps_share_a_region_unless_they_call_python():
    run(
        SETUP
        + """
        weight = cd.randn(16, 16, 3, 3) / 12

        def model(x):
            for _ in range(20):
                x = cd.nn.functional.conv2d(x, weight, padding=1)
            return x

        frozen, x = cd.freeze(model), cd.randn(2, 16, 24, 24)
        expected = model(x).numpy().tobytes()

        def check():
            assert frozen(x).numpy().tobytes() == expected

        until_in_region(long_program(hidden(lambda: seen.append(in_parallel()))))
        check()
        before = statistics()[0]
        until(lambda: statistics()[0] > before, check)
        # A program inside a program, one on another thread, and one after a fork.
        until_in_region(long_program(hidden(lambda: (check(), seen.append(in_parallel())))))
        in_thread(check)
        in_child(check)
        check()

        seen.clear()
        cd.set_num_threads(2)
        long_program(PythonStep(lambda: seen.append(in_parallel()), 0))()
        assert seen == [0] * 20
        """
    )


def test_an_exception_or_a_signal_ends_the_region():
    run(
        SETUP
        + """
        def fail():
            seen.append(in_parallel())
            raise KeyError("of the step")

        def expect_failure():
            calls = len(seen)
            try:
                long_program(hidden(fail))()
            except KeyError:
                assert len(seen) == calls + 1 and not in_parallel()
            else:
                raise AssertionError

        until_in_region(expect_failure)

        def interrupt(*_):
            raise KeyError(in_parallel())

        signal.signal(signal.SIGALRM, interrupt)
        endless = Program([])
        for count in 16, 16, 16, 16, 16, 100_000:
            endless = Program([(endless, [])] * count)
        cd.set_num_threads(2)
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        try:
            endless()
        except KeyError as error:
            assert error.args == (0,)
        else:
            raise AssertionError
        torch_work()
        until_workers_help()
        """
    )
