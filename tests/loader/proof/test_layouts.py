"""Random walks through reshapes, which scatter the batch among the other axes."""

import math
import random

import pytest

from tests.loader.proof.cases import graph, keeps_rows_apart, outcome

INPUT = "float[n, t, 4] x"
SIZES = "n = Shape<end = 1>(x) t = Shape<start = 1, end = 2>(x) "


class Walk:
    """Each axis is a list of factors: "n", "t" or 2."""

    def __init__(self, rng):
        self.rng, self.lines = rng, []
        self.name, self.axes = "x", [["n"], ["t"], [2, 2]]

    def add(self, text):
        self.lines.append(f"v{len(self.lines)} = {text}")
        return f"v{len(self.lines) - 1}"

    def size(self, factors):
        size = f"$[{math.prod(f for f in factors if f == 2)}]"
        for name in (factor for factor in factors if factor != 2):
            size = self.add(f"Mul({size}, {name})")
        return size

    def reshape(self, axes):
        sizes = [self.size(factors) for factors in axes]
        if self.rng.random() < 0.5:
            sizes[self.rng.randrange(len(sizes))] = "$[-1]"
        shape = self.add(f"Concat<axis = 0>({', '.join(sizes)})")
        self.name, self.axes = self.add(f"Reshape({self.name}, {shape})"), axes

    def step(self):
        rng, name, axes = self.rng, self.name, self.axes
        axis = rng.randrange(len(axes))
        match rng.choice("reshape reshape transpose double halve work pair".split()):
            case "reshape":
                factors = [factor for each in axes for factor in each]
                if rng.random() < 0.2:
                    rng.shuffle(factors)
                cuts = [0, *sorted(rng.choices(range(len(factors) + 1), k=2)), len(factors)]
                self.reshape([factors[cuts[i] : cuts[i + 1]] for i in range(3)])
            case "transpose":
                order = rng.sample(range(3), 3)
                self.name = self.add(f"Transpose<perm = {order}>({name})")
                self.axes = [axes[each] for each in order]
            case "double":
                repeats = [1 + (each == axis) for each in range(3)]
                joined = f"Concat<axis = {axis}>({name}, {self.add(f'Neg({name})')})"
                self.name = self.add(rng.choice([joined, f"Tile({name}, ${repeats})"]))
                axes[axis].insert(0, 2)
            case "halve" if 2 in axes[axis]:
                axes[axis].remove(2)
                half = self.size(axes[axis])
                bounds = rng.choice([f"$[0], {half}", f"{half}, $[END]"])
                self.name = self.add(f"Slice({name}, {bounds}, $[{axis}])")
            case "work":
                self.name = self.add(f"CumSum({name}, ${axis})")
            case "pair":  # With the same elements in another order.
                other = self.add(f"Transpose<perm = {rng.sample(range(3), 3)}>({name})")
                other = self.add(f"Reshape({other}, {self.add(f'Shape({name})')})")
                self.name = self.add(f"Add({name}, {other})")

    def finish(self):
        """Bring what seems to be the batch back to the front."""
        factors = [factor for each in self.axes for factor in each]
        at = factors.index("n")
        self.reshape([factors[:at], ["n"], factors[at + 1 :]])
        return f"{SIZES} {' '.join(self.lines)} y = Transpose<perm = [1, 0, 2]>({self.name})"


def walk(rng):
    path = Walk(rng)
    for _ in range(rng.randint(2, 7)):
        path.step()
    return path.finish()


@pytest.mark.parametrize("seed", range(5))
def test_whatever_is_proved_keeps_rows_apart(seed):
    rng, proved = random.Random(seed), 0
    for _ in range(60):
        body = walk(rng)
        if outcome(model := graph(body, INPUT)) == "proved":
            assert keeps_rows_apart(model), body
            proved += 1
    assert proved >= 20
