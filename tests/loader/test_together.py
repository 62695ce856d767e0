import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from opstage.loader.together import _Queue, _queues, together, turn


class CountedLock:
    """Signals each arrival, so that a test knows when a thread has joined the queue."""

    def __init__(self):
        self.arrivals, self._lock = threading.Semaphore(0), threading.Lock()

    def __enter__(self):
        self.arrivals.release()
        self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()


@pytest.mark.parametrize("fails", [False, True])
def test_those_who_come_during_a_reading_share_the_next_and_others_do_not_wait(fails):
    queue = _queues["file"] = _Queue()
    queue.lock, begun, finish, readings = CountedLock(), threading.Event(), threading.Event(), []

    def read():
        readings.append(len(readings))
        begun.set()
        assert finish.wait(60)
        if fails:
            raise ValueError(readings[-1])
        return readings[-1]

    with ThreadPoolExecutor(9) as pool:
        calls = [pool.submit(together, "file", read)]
        assert begun.wait(60)
        calls += [pool.submit(together, "file", read) for _ in range(8)]
        assert all(queue.lock.arrivals.acquire(timeout=60) for _ in calls)
        assert together("other", lambda: "at once") == "at once"
        finish.set()
    outcomes = [call.exception().args[0] if fails else call.result() for call in calls]
    assert outcomes == [0] + [1] * 8
    assert len({call.exception() for call in calls}) == (9 if fails else 1)


def test_neither_a_failure_nor_a_result_is_kept():
    with pytest.raises(ZeroDivisionError):
        together("sum", lambda: 1 / 0)
    assert [together("sum", lambda n=n: n) for n in (1, 2)] == [1, 2]


def test_a_wait_for_a_turn_can_be_given_up():
    with turn("key"), turn("other"), pytest.raises(ZeroDivisionError), turn("key", lambda: 1 / 0):
        pass
    with turn("key", lambda: 1 / 0):
        pass
