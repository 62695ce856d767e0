"""When to stop restarting a worker: in a crash loop, and not for deaths between good answers."""

import signal

MAX_KILLS, MAX_CRASHES, MAX_FAILED_LOADS = 30, 10, 3
"""How many of each, in a row, use up the budget. A kill from outside says least of the model."""
STEADY_AFTER = 60.0
"""Seconds of life that count as an answer, for a model that gets no requests."""


class Budget:
    def __init__(self) -> None:
        self.deaths = 0
        self._spent = 0

    def refill(self) -> None:
        self.deaths = self._spent = 0

    def spend(self, signal_number: int | None, load_failed: bool) -> bool:
        """Count a death. Returns whether the worker may be started again."""
        killed = signal_number in (signal.SIGKILL, signal.SIGTERM)
        allowed = MAX_FAILED_LOADS if load_failed else MAX_KILLS if killed else MAX_CRASHES
        self.deaths += 1
        self._spent += MAX_KILLS // allowed
        return self._spent < MAX_KILLS
