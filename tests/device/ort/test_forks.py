import os
import threading
import time

import anyio
import pytest

import opstage
from tests.support import one_op, until


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
async def test_a_fork_waits_for_a_thread_that_is_making_a_session():
    entered, left = threading.Event(), []

    @opstage.op("demo", "Slow", "float32 -> float32")
    class Slow:
        @staticmethod
        def infer_shapes(attrs, shapes):
            if not entered.is_set():
                entered.set()
                time.sleep(0.3)
                left.append(True)

        def execute(self, ctx):
            ctx.output(0, 0)

    async with opstage.open_runtime() as runtime, anyio.create_task_group() as tasks:
        tasks.start_soon(lambda: runtime.load(one_op("Slow"), ops=[Slow]))
        await until(entered.is_set)
        if not (child := os.fork()):
            os._exit(0 if left else 1)
        assert os.waitpid(child, 0)[1] == 0
