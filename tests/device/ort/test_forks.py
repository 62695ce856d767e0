import os
import threading
import time

import pytest

from opstage.device.ort.forks import no_fork


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_for_a_thread_inside_the_engine():
    entered, left = threading.Event(), []

    def make_session():
        with no_fork():
            entered.set()
            time.sleep(0.2)
            left.append(True)

    (thread := threading.Thread(target=make_session)).start()
    entered.wait()
    if not (child := os.fork()):
        with no_fork():
            os._exit(0 if left else 1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0
