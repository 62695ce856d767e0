"""The operations of the stress benchmark. Each checks its own result, and returns its outcome."""

import asyncio
import itertools
import os
import signal
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import anyio
import numpy as np
import sniffio

import opstage
from bench.stress_checks import children
from bench.stress_models import PACKED, SPECIALIZED, Mode, rows

FEWEST, MOST = 4, 12
"""Models at a time."""
ISOLATED = 0.015
ABANDONED = 0.15
"""The share of loads, swaps, unloads, reselects and HTTP requests whose caller has a deadline."""
_MODES = [Mode.PLAIN] * 189 + [Mode.LAUNCH] * 8 + [Mode.BACKGROUND] * 2 + [Mode.SLOW]


class WrongAnswerError(Exception):
    pass


@dataclass(eq=False)
class Known:
    """A model, and what we know of it without asking."""

    model: opstage.Model
    recipes: dict
    """By version."""
    unloading: bool = False
    swapping: anyio.Lock = field(default_factory=anyio.Lock)
    """A swap does not say which number it got, so ours take turns."""

    def isolated(self):
        return self.recipes[self.model.version].options["isolate"]


class Operations:
    """Every public method is an operation, and takes the `Random` that settles its details."""

    def __init__(self, runtime, pantry, post, order):
        self.models = []
        self.deaths = 0
        """How many we have asked for."""
        self.kernel_answers = 0
        self._runtime, self._pantry, self._post, self._order = runtime, pantry, post, order
        self._serials = itertools.count(1)
        self._kept = deque(maxlen=256)
        self._reselects = 0
        self._selection = [False]
        """Whether the kernel is selected, or None if we cannot know. A new list at each change."""
        self._native = sniffio.current_async_library() == "asyncio"

    async def run(self, random):
        known = random.choice(self.models)
        return await self._ask(known, known.model, random, random.choice(_MODES))

    async def cancel(self, random):
        known = random.choice(self.models)
        mode = random.choice((Mode.PLAIN, Mode.LAUNCH, Mode.BACKGROUND, Mode.SLOW))
        return await self._within(random, 1e-3, self._ask(known, known.model, random, mode))

    async def fail(self, random):
        known = random.choice(self.models)
        return await self._ask(known, known.model, random, Mode.FAIL)

    async def pin(self, random):
        known = random.choice(self.models)
        try:
            async with known.model.pin() as pinned:
                for _ in range(3):
                    outcome = await self._ask(known, pinned, random, random.choice(_MODES))
                return outcome
        except opstage.ClosedError as error:
            return self._excuse(known, error)

    async def http(self, random):
        return await self._perhaps_abandon(random, 5e-3, self._http(random))

    async def observe(self, random):
        known, runtime = random.choice(self.models), self._runtime
        calls = known.model.stats, known.model.memory_stats, runtime.libraries
        try:
            await random.choice((*calls, runtime.memory_stats, runtime.empty_cache))()
        except opstage.ClosedError as error:
            return self._excuse(known, error)
        return "done"

    async def load(self, random):
        if len(self.models) >= MOST:
            await self.unload(random)
        load = self._load(random, random.random() < ISOLATED)
        return await self._perhaps_abandon(random, 0.05, load)

    async def swap(self, random):
        return await self._perhaps_abandon(random, 0.05, self._swap(random))

    async def unload(self, random):
        while len(staying := [known for known in self.models if not known.unloading]) <= FEWEST:
            await self._load(random, False)
        return await self._perhaps_abandon(random, 5e-3, self._unload(random.choice(staying)))

    async def reselect(self, random):
        return await self._perhaps_abandon(random, 0.05, self._reselect(random.random() < 0.6))

    async def crash(self, random):
        known = await self._isolated(random)
        self.deaths += 1
        return await self._ask(known, known.model, random, Mode.CRASH)

    async def kill(self, random):
        """Any of our workers, be it loading, serving or stopping."""
        await self._isolated(random)
        for pid in random.sample(pids := sorted(children()), len(pids)):
            with suppress(ProcessLookupError, FileNotFoundError):
                if b"boot.py" in Path(f"/proc/{pid}/cmdline").read_bytes() and pid in children():
                    self.deaths += 1
                    os.kill(pid, signal.SIGKILL)
                    return "done"
        return "no worker"

    async def begin(self, random):
        while len(self.models) < (FEWEST + MOST) // 2:
            await self._load(random, False)

    async def end(self, random):
        """Each model still answers, and outputs that were kept outlive them all unchanged."""
        for known in list(self.models):
            while await self._ask(known, known.model, random, Mode.PLAIN) == "worker died":
                pass
            await self._unload(known)
        while self._kept:
            self._check_kept()

    async def _ask(self, known, model, random, mode):
        version, selection = model.version, self._selection
        recipe = known.recipes[version]
        many = random.random() < 0.04 and not recipe.options["static_shapes"]
        x = rows(random.getrandbits(23), random.randint(2, 20) if many else 1, mode)
        into = {"y": np.empty_like(x)} if random.random() < 0.05 else None
        wait = random.random() < 0.95
        try:
            outputs = await model.run({"x": x}, into=into, wait=wait)
        except opstage.OpstageError as error:
            if mode is Mode.FAIL and "asked to fail" in str(error):
                return "failed"
            if isinstance(error, opstage.OverloadedError) and not wait:
                return "overloaded"
            return self._excuse(known, error, recipe)
        y = into["y"] if into else outputs["y"]
        if outputs.version != version or mode >= Mode.FAIL:
            raise WrongAnswerError(f"version {version}, {mode!r}: got version {outputs.version}")
        self._check(recipe, x, answer := y.tolist(), selection)
        if random.random() < 0.01:
            if len(self._kept) == self._kept.maxlen:
                self._check_kept()
            self._kept.append((y, answer))
        return "done"

    def _check(self, recipe, x, answer, selection):
        tickets = x[:, 0].tolist()
        if [row[:3] for row in answer] != [[t, recipe.mark, recipe.serial] for t in tickets]:
            raise WrongAnswerError(f"{answer} for {tickets}, {recipe.mark=}, {recipe.serial=}")
        fits = recipe.mark % PACKED == SPECIALIZED
        if recipe.options["batching"] and fits:  # It depends on how many rows ran together.
            selected = None if selection[0] else selection[0]
        else:
            selected = selection[0] if fits and len(x) == 1 else False
        used = answer[0][3]
        self.kernel_answers += used == 1
        if selected is not None and selection is self._selection and used != selected:
            raise WrongAnswerError(f"a static kernel {'ran' if used else 'did not run'}: {answer}")

    def _check_kept(self):
        y, answer = self._kept.popleft()
        if y.tolist() != answer:
            raise WrongAnswerError(f"an output changed from {answer} to {y.tolist()}")

    def _excuse(self, known, error, recipe=None):
        """The outcome, for an error that we brought about. Any other is raised."""
        if isinstance(error, opstage.ClosedError) and known and known.unloading:
            return "closed"
        if recipe and recipe.options["isolate"] and self.deaths and "the worker of" in str(error):
            return "worker died"
        raise error

    async def _http(self, random):
        known, x = random.choice(self.models), rows(random.getrandbits(23))
        model, first, selection = known.model, known.model.version, self._selection
        tensor = {"name": "x", "datatype": "FP32", "shape": [1, 4], "data": x[0].tolist()}
        status, body = await self._post(f"/v2/models/{model.name}/infer", {"inputs": [tensor]})
        versions = range(first, model.version + 1)
        if status == 200 and (version := int(body["model_version"])) in versions:
            self._check(known.recipes[version], x, [body["outputs"][0]["data"]], selection)
            return "done"
        if status == 503 and "max_queue" in body["error"]:
            return "overloaded"
        if status in (404, 503) and known.unloading:
            return "closed"
        for version in versions:
            if status == 500 and known.recipes[version].options["isolate"]:
                return self._excuse(None, opstage.RunError(body["error"]), known.recipes[version])
        raise WrongAnswerError(f"status {status} from versions {versions}: {body}")

    async def _load(self, random, isolate):
        recipe = self._pantry.recipe(random, serial := next(self._serials), isolate)
        name = f"m{serial}"
        if isolate:
            self._order.in_doubt.add((name, 1))
        try:
            model = await self._runtime.load(recipe.source, name=name, **recipe.options)
        except BaseException as error:
            self._order.shared.add((name, 1))
            return self._excuse(None, error, recipe)
        self.models.append(Known(model, {1: recipe}))
        return "done"

    async def _swap(self, random):
        known = random.choice(self.models)
        recipe = self._pantry.recipe(random, next(self._serials), random.random() < ISOLATED)
        source, options = recipe.source, recipe.options | {"allow_breaking": True}
        doom = random.random()
        if doom < 0.05:
            source = b"not a model"
        elif doom < 0.1:
            options["warmup"] = {"x": rows(0, 1, Mode.FAIL)}
        async with known.swapping:
            model, version = known.model, known.model.version + 1
            known.recipes[version] = recipe
            if options["isolate"]:
                self._order.in_doubt.add((model.name, version))
            try:
                await model.swap(source, **options)
            except BaseException as error:
                if model.version != version:
                    self._order.shared.add((model.name, version))
                    if doom < 0.1 and isinstance(error, opstage.LoadError):
                        return "refused"
                return self._excuse(known, error, recipe)
            if doom < 0.1 or model.version != version:
                raise WrongAnswerError(f"a swap gave {model}, {doom=}")
        return "done"

    async def _unload(self, known):
        known.unloading = True
        try:
            await known.model.unload()
        finally:
            if known in self.models:
                self.models.remove(known)
        return "done"

    async def _reselect(self, select):
        folder = self._pantry.kernels if select else self._pantry.no_kernels
        self._reselects += 1
        self._selection = [None]
        try:
            report = await self._runtime.reselect_static_kernels(folder)
        finally:
            self._reselects -= 1
        if not self._reselects:
            self._selection = [select]
        if len(report.selected + report.rejected + report.unused) != select:
            raise WrongAnswerError(report)
        return "done"

    async def _isolated(self, random):
        while not (found := [k for k in self.models if k.isolated() and not k.unloading]):
            await self._load(random, True)
        return random.choice(found)

    async def _perhaps_abandon(self, random, seconds, call):
        return await (self._within(random, seconds, call) if random.random() < ABANDONED else call)

    async def _within(self, random, seconds, call):
        """Give up at a random moment, by each of the ways that this loop has."""
        delay, way = seconds * random.random() ** 2, random.randrange(3)
        if not self._native or way == 0:
            with anyio.move_on_after(delay):
                return await call
        elif way == 1:
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    return await call
        else:
            task = asyncio.ensure_future(call)
            await asyncio.sleep(delay)
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                return task.result()
        return "cancelled"
