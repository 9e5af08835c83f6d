"""A fork leaves the child one thread, and the parent's locks and OpenMP pools as they were."""

from programs import needs_threads, run

pytestmark = needs_threads


def test_a_child_that_first_imports_convdrop_runs_after_its_parent_used_pytorchs_threads():
    run("""
        import torch
        torch.set_num_threads(2)
        torch_work()

        def child():
            import convdrop as cd
            cd.set_num_threads(2)
            expected = work()
            until_workers_help()
            cd.set_num_threads(1)
            assert work() == expected

        def loaded(batch):
            import convdrop as cd
            return cd.get_num_threads(), work()

        in_child(child)
        in_child(lambda: in_child(child))
        in_thread(lambda: (torch_work(), in_child(child)))
        ((threads, found),) = torch.utils.data.DataLoader(
            [0], num_workers=1, collate_fn=loaded, multiprocessing_context="fork"
        )
        assert (threads, found) == (1, work())
    """)


def test_pytorch_runs_in_a_child_whose_parent_used_only_convdrops_threads():
    run("""
        import convdrop as cd
        cd.set_num_threads(2)
        expected = work()

        def child():
            import torch
            torch.set_num_threads(2)
            torch_work()
            cd.set_num_threads(2)
            assert work() == expected

        def parent():
            torch.set_num_threads(2)
            cd.set_num_threads(2)
            assert work() == expected
            in_child(child)
            torch_work()
            assert work() == expected

        import torch
        in_child(child)
        time.sleep(0.2)  # convdrop looks for PyTorch ten times a second
        parent()
        in_thread(parent)
    """)


def test_a_child_starts_on_one_thread_and_may_ask_for_more_even_if_it_forked_during_a_kernel():
    run("""
        import convdrop as cd
        cd.set_num_threads(2)
        expected, stop = work(), threading.Event()

        def child(generations=2):
            assert cd.get_num_threads() == 1
            assert work() == expected
            assert len(tids()) == 1
            cd.set_num_threads(3)
            assert cd.get_num_threads() == 3
            until_workers_help()
            assert work() == expected
            if generations > 1:
                in_child(lambda: child(generations - 1))

        threading.Thread(target=until, args=(stop.is_set, lambda: work(64)), daemon=True).start()
        for _ in range(3):
            in_child(child)
            in_thread(lambda: in_child(child))
        stop.set()
    """)


def test_a_child_draws_numbers_though_another_thread_was_drawing_at_the_fork():
    run("""
        import convdrop as cd
        drawing, forking = threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)

        def draw():
            with cd._random._LOCK:
                drawing.set()
                forking.wait()
                time.sleep(0.1)

        threading.Thread(target=draw).start()
        drawing.wait()
        in_child(lambda: cd.rand(3))
    """)
