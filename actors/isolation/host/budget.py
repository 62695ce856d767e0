"""When to stop restarting a worker: in a crash loop, and not for deaths between good answers."""

import signal

MAX_KILLS, MAX_CRASHES, MAX_FAILED_LOADS = 30, 10, 3
"""How many of each, in a row, use up the budget. A kill from outside says least of the model."""
STEADY_AFTER = 60.0
"""Seconds of life that count as an answer, for a model that gets no requests."""
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 2.0


class Budget:
    def __init__(self) -> None:
        self.deaths = 0
        self._spent = self._shortages = 0

    @property
    def pause(self) -> float:
        """Seconds before the next start: none after one death, and then twice as long each time."""
        tries = min(self.deaths + self._shortages, 16)
        return 0 if tries < 2 else min(_FIRST_PAUSE * 2.0 ** (tries - 2), _LONGEST_PAUSE)

    def wait_out(self) -> bool:
        """Count a start that the system refused, which spends nothing. True if that has gone on."""
        self._shortages += 1
        return self.pause == _LONGEST_PAUSE

    def refill(self) -> None:
        self.deaths = self._spent = self._shortages = 0

    def spend(self, signal_number: int | None, load_failed: bool) -> bool:
        """Count a death. Returns whether the worker may be started again."""
        killed = signal_number in (signal.SIGKILL, signal.SIGTERM)
        allowed = MAX_FAILED_LOADS if load_failed else MAX_KILLS if killed else MAX_CRASHES
        self.deaths += 1
        self._spent += MAX_KILLS // allowed
        return self._spent < MAX_KILLS
