"""Choose the instruction set, and the format of each product."""

import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from opstage import _core
from opstage.device.values.arrays import Array
from opstage.errors import LoadError
from opstage.options import Precision

FORCING = "OPSTAGE_INSTRUCTION_SET"
LADDERS: dict[Precision, tuple[str, ...]] = {
    "int8": ("int8", "int8_wide", "bf16", "float32"),
    "bf16": ("bf16", "float32"),
    "float32": ("float32",),
}
"""The formats that a precision may use, from the fastest to the most exact."""
BUDGETS: dict[Precision, float] = {"int8": 0.1, "bf16": 0.014, "float32": 1e-4}
"""The relative error that it may cause. The first two are cosines of 0.995 and 0.9999."""
_SMOOTHING = 0.4
"""The power of an input's size that its weights take. From 0.3 to 0.5 measured about the same."""
_MARGIN = 0.85
"""The share of the budget that a search may use up. It fits itself to a few examples."""
_MOST_TRIES = 24
"""How many mixtures of two formats are measured. Each costs a run on every example."""


def instruction_set() -> str:
    """The best that this CPU has, unless the environment names another."""
    known = _core.instruction_sets()
    if (name := os.environ.get(FORCING) or known[0]) not in known:
        raise LoadError(f"{FORCING} is {name!r}, and this CPU runs only {', '.join(known)}")
    return name


def is_forced() -> bool:
    return bool(os.environ.get(FORCING))


def budget_for(precision: Precision, made_up: Sequence[Mapping[str, Array]]) -> float:
    """Noise flatters int8: Whisper's encoder errs nearly twice as much on speech. Ids do not."""
    arrays = (array for case in made_up for array in case.values())
    noise = any(a.dtype.kind not in "ib" and a.size and a.min() < a.max() for a in arrays)
    return BUDGETS[precision] / (2 if noise and precision == "int8" else 1)


def smoothing(samples: Sequence[Array]) -> Array | None:
    """What to divide a product's inputs by, given some of its rows, and multiply its weights.

    A weight's rounding is multiplied by its input, so the inputs that are always large need the
    finest weights. Part of their size is moved over. A small one may be large in other requests.
    """
    with np.errstate(all="ignore"):
        squares = [np.square(rows, dtype=np.float64) for rows in samples]
        shares = [row for rows in squares for row in rows / rows.mean(1, keepdims=True)]
    if not (shares := [row for row in shares if np.isfinite(row).all()]):
        return None
    means = np.mean(shares, 0)
    sizes = np.sqrt(np.maximum(means / max(np.median(means), 1e-4), 1))
    return np.array(sizes**_SMOOTHING, np.float32)


def choose_formats(
    ladders: Mapping[str, Sequence[str]],
    measure: Callable[[dict[str, str]], float],
    budget: float,
) -> tuple[dict[str, str], float]:
    """Fast formats whose error is within the budget, and that error. It may be over, if all are.

    Every product climbs its ladder until the model is good enough. Then groups of them, which are
    halved as they fail, step down again. So what is returned has been measured as a whole.
    """

    def at(rung: int) -> dict[str, str]:
        """The ladders end together."""
        return {key: ladder[max(rung, -len(ladder))] for key, ladder in ladders.items()}

    lowest = rung = -max(map(len, ladders.values()))
    while not (error := measure(formats := at(rung))) <= budget and rung < -1:
        rung += 1
    for below in reversed(range(lowest, rung if error <= budget else lowest)):
        upper, lower = at(below + 1), at(below)
        movable = [key for key in formats if formats[key] == upper[key] != lower[key]]
        groups = deque(_halves(movable) if formats == upper else filter(None, [movable]))
        for _ in range(_MOST_TRIES):
            if not groups:
                break
            group = groups.popleft()
            if (
                found := measure(tried := formats | {k: lower[k] for k in group})
            ) <= budget * _MARGIN:
                formats, error = tried, found
            else:
                groups += _halves(group)
    return formats, error


def _halves(keys: list[str]) -> list[list[str]]:
    return [keys[: len(keys) // 2], keys[len(keys) // 2 :]] if keys[1:] else []
