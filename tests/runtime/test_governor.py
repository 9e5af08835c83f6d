"""The choice of a team's size, on a simulated clock."""

import pytest

from convdrop._native.governor import Governor

MICROSECOND, MILLISECOND, SECOND = 10**3, 10**6, 10**9


def simulate(governor, threads, cores, start, duration):
    """Loops of a millisecond's work, which stall for a time slice if they have more threads than `cores`.

    Returns how many there were for each size of team.
    """
    now, loops = start, {}
    while now < start + duration:
        allowed = governor.allowed(threads, now)
        working, waiting = MILLISECOND // allowed, 4 * MILLISECOND if allowed > cores else 5 * MICROSECOND
        now += working + waiting
        if allowed > 1:
            governor.record(allowed, 4, working, waiting, now)
        loops[allowed] = loops.get(allowed, 0) + 1
    return loops


@pytest.mark.parametrize(("threads", "cores"), [(2, 1), (4, 3), (16, 15), (16, 5), (64, 1)])
def test_the_team_shrinks_to_the_free_cores_and_grows_back(threads, cores):
    governor = Governor()
    assert set(simulate(governor, threads, threads, 0, SECOND)) == {threads}
    busy = simulate(governor, threads, cores, SECOND, 5 * SECOND)
    assert sum(busy.values()) > 0.65 * cores * 5000
    assert sum(count for size, count in busy.items() if size > cores) < 75
    simulate(governor, threads, threads, 6 * SECOND, 2 * SECOND)
    assert set(simulate(governor, threads, threads, 8 * SECOND, SECOND)) == {threads}


@pytest.mark.parametrize(
    ("tasks", "working", "waiting", "loops"),
    [
        pytest.param(4, MILLISECOND, 60 * SECOND, 1, id="a process that was stopped once"),
        pytest.param(1, 50 * MILLISECOND, 60 * MILLISECOND, 100, id="one long task each"),
        pytest.param(2, 10 * MICROSECOND, 80 * MICROSECOND, 1000, id="workers that have to wake"),
        pytest.param(16, 50 * MILLISECOND, 20 * MILLISECOND, 100, id="stalls that cost less than a thread gains"),
    ],
)
def test_waits_that_fewer_threads_would_not_mend_keep_the_team(tasks, working, waiting, loops):
    governor = Governor()
    for loop in range(loops):
        governor.record(2, tasks, working, waiting, loop)
        assert governor.allowed(2, loop) == 2
