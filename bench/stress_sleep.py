"""The stress benchmark's lazy models, which take turns in memory while the cache is pruned."""

import shutil
from contextlib import suppress
from functools import partial

import numpy as np
import onnx.parser

import opstage
from bench.stress_models import (
    BALLAST,
    BATCHING,
    BUILDS,
    PACKED,
    Mode,
    Recipe,
    graph,
    with_ballast,
)
from bench.stress_operations import Known, Operations, WrongAnswerError
from opstage.loader.store import upkeep

SLEEPERS, SUMMERS = 4, 2
WEIGHT_LIMIT = 7 * BALLAST // 2
"""Room for three of them, beside the other models, which weigh next to nothing."""
_SUM = """
    <ir_version: 10, opset_import: ["": 21]>
    g (float[n, 1] x, float[n, 1] before) => (float[n, 1] y, float[n, 1] after) {
        after = Add(x, before)
        y = Identity(after)
    }"""


class WithSleep(Operations):
    """They have operations of their own, or nearly every run would wait for a waking."""

    async def begin(self, random):
        await super().begin(random)
        self._sleepers, self._summers = [], []
        for number in range(SLEEPERS):
            recipe = self._lazy_recipe(random)
            model = await self._load_lazy(f"sleeper{number}", recipe.source, recipe.options)
            self._sleepers.append(Known(model, {1: recipe}))
        source = with_ballast(onnx.parser.parse_model(_SUM).SerializeToString())
        options = {"state": opstage.State({"after": "before"}), "batching": opstage.Batching()}
        for number in range(SUMMERS):
            self._summers.append(await self._load_lazy(f"summer{number}", source, options))

    async def end(self, random):
        for model in self._summers:
            await self._sum(model, random)
            await model.unload()
        self.models += self._sleepers
        await super().end(random)

    async def doze(self, random):
        return await self._perhaps_abandon(random, 0.02, self._doze(random))

    async def doze_in_sequence(self, random):
        steps = self._sum(random.choice(self._summers), random)
        return await self._perhaps_abandon(random, 0.02, steps)

    async def swap_sleeper(self, random):
        known, recipe = random.choice(self._sleepers), self._lazy_recipe(random)
        async with known.swapping:
            known.recipes[known.model.version + 1] = recipe
            await known.model.swap(recipe.source, **recipe.options)
        return "done"

    async def prune(self, random):
        root = self._pantry.cache
        work = partial(shutil.rmtree, root, ignore_errors=True)
        if random.random() < 0.7:
            work = partial(upkeep.prune, root / upkeep.FORMAT, random.choice((0, 2 * BALLAST)))
        with suppress(FileNotFoundError):  # Another has just deleted it all.
            await self._runtime._services.supervisor.offload(work)
        return "done"

    async def _doze(self, random):
        known = random.choice(self._sleepers)
        mode = random.choice((Mode.PLAIN, Mode.LAUNCH, Mode.BACKGROUND, Mode.FAIL))
        if random.random() < 0.8:
            return await self._ask(known, known.model, random, mode)
        async with known.model.pin() as pinned:
            outcome = await self._ask(known, pinned, random, mode)
            if not pinned.resident:
                raise WrongAnswerError(f"{pinned} slept while it was pinned")
            return outcome

    async def _sum(self, model, random):
        total = 0
        async with model.sequence() as sequence:
            for _ in range(3):
                total += (x := random.randrange(1000))
                if (y := (await sequence.run({"x": np.float32([[x]])}))["y"].item()) != total:
                    raise WrongAnswerError(f"a sequence's sum is {y}, not {total}")
        return "done"

    async def _load_lazy(self, name, source, options):
        self._order.lazy.add(name)
        return await self._runtime.load(source, name=name, lazy=True, **options)

    def _lazy_recipe(self, random):
        """Its op wakes from what it serialized, as it does from a package."""
        build, serial = random.choice(BUILDS), next(self._serials)
        options = {
            "ops": [self._pantry.libraries[build]],
            "isolate": False,
            "batching": BATCHING,
            "static_shapes": None,
            "max_queue": random.choice((2, 1024)),
        }
        return Recipe(with_ballast(graph(serial)), options, build + PACKED, serial)
