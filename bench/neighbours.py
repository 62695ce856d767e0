"""Several kinds of request in one process: how long the small or urgent ones wait for the rest.

The peer awaits plain sessions on threads, with whichever thread count and spinning suit it best.
"""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import anyio
import anyio.to_thread
import numpy as np
import onnx.parser

import opstage
from bench import harness, load, peers
from bench.harness import CORES, duration, percentile
from opstage.loader.hub import local_path

SETTINGS = (1, False), (CORES, False), (CORES, True)
clock = time.perf_counter


def main(argv):
    parser = harness.parser(__doc__, rounds=3, seconds=3.0)
    parser.add_argument("--only", choices=PARTS, action="append", help="run just this part")
    parser.add_argument("--plot", type=Path, help="where to draw the small requests' latencies")
    options = parser.parse_args(argv)
    harness.run(options.loop, measure, options)


async def measure(options):
    curves = {}
    for name in options.only or PARTS:
        curves |= await PARTS[name](options) or {}
    if options.plot:
        plot(curves, options.plot)


def on_threads(session, outputs=None):
    limiter = anyio.CapacityLimiter(1000)
    return partial(anyio.to_thread.run_sync, partial(session.run, outputs), limiter=limiter)


def label(setting):
    return f"threads: {setting[0]} a run{', spinning' * setting[1]}"


class Beside(NamedTuple):
    latencies: list[float]
    bulk_rate: float


async def beside(small, every, bulk, callers, seconds):
    """Send `small` on a schedule while `callers` keep sending `bulk`. Either may be None."""
    latencies, spans = [], []

    async def keep_busy():
        while (before := clock()) < end:
            await bulk()
            spans.append((before, clock()))

    end = clock() + seconds
    async with anyio.create_task_group() as group:
        for _ in range(callers if bulk else 0):
            group.start_soon(keep_busy)
        due = clock() + min(0.2, seconds / 2)
        while small and (due < end or not latencies):
            await anyio.sleep(due - clock() if due > clock() else 0)
            before = clock()
            await small()
            latencies.append(clock() - before)
            due = max(due + every, clock())
    last = max((after for _, after in spans), default=end)
    return Beside(latencies, len(spans) / (last - end + seconds))


async def compare_beside(title, contenders, every, callers, options):
    """Each contender is its small call and its bulk call. The first is opstage."""
    small, bulk = next(iter(contenders.values()))
    contenders = {"opstage, idle": (small, None), "opstage, bulk alone": (None, bulk)} | contenders
    turns = {}
    for name, (small, bulk) in contenders.items():
        for call in filter(None, (small, bulk)):
            await call()
        seconds = options.seconds if bulk else options.seconds / 2
        turns[name] = partial(beside, small, every, bulk, callers, seconds)
    rounds = await harness.interleave(turns, options.rounds)
    alone, rows, curves = rounds["opstage, bulk alone"], [], {}
    for name, results in rounds.items():
        times = [latency for result in results for latency in result.latencies]
        shares = [a.bulk_rate / b.bulk_rate for a, b in zip(results, alone, strict=True)]
        rate = harness.median([result.bulk_rate for result in results])
        waits = [duration(percentile(times, p)) if times else "" for p in (50, 95)]
        rows.append((name, *waits, f"{rate:.2f}", f"{harness.median(shares):.0%}"))
        if times:
            curves[name] = times
    harness.print_table(title, ("", "p50", "p95", "bulk requests/s", "of bulk alone"), rows)
    return {title: curves}


async def voice(options):
    silero = harness.silero()
    whisper = local_path("hf://Xenova/whisper-tiny/onnx/encoder_model.onnx")
    random, wanted = np.random.default_rng(0), ["last_hidden_state"]
    frame = {
        "input": random.normal(size=(1, 576)).astype("f"),
        "state": np.zeros((2, 1, 128), "f"),
        "sr": np.array(16000),
    }
    audio = {"input_features": random.normal(size=(1, 80, 3000)).astype("f")}
    async with opstage.open_runtime() as runtime:
        vad, encoder = await runtime.load(silero), await runtime.load(whisper)
        contenders = {
            "opstage": (partial(vad.run, frame), partial(encoder.run, audio, outputs=wanted))
        }
        small = partial(on_threads(peers.session(silero, 1, False)), frame)
        for setting in SETTINGS[: 1 if options.quick else None]:
            bulk = on_threads(peers.session(whisper, *setting), wanted)
            contenders[label(setting)] = small, partial(bulk, audio)
        title = "A Silero VAD frame every 32 ms, beside two callers of Whisper-tiny's encoder"
        return await compare_beside(title, contenders, 0.032, 2, options)


async def priority(options):
    path, query = harness.minilm(), harness.tokenize()
    passages = load.Feed(load.traffic(64, 1, 0))
    async with opstage.open_runtime() as runtime:
        model = await runtime.load(path, batching=load.BATCHING)
        plain = on_threads(session := peers.session(path, 1, False))
        queue = partial(anyio.to_thread.run_sync, limiter=anyio.CapacityLimiter(CORES))
        contenders = {
            "opstage, high over low": (
                partial(model.run, query, priority="high"),
                lambda: model.run(passages(), priority="low"),
            ),
            "opstage, no priorities": (partial(model.run, query), lambda: model.run(passages())),
            "threads: one for each core, and one for queries": (
                partial(plain, query),
                lambda: queue(session.run, None, passages()),
            ),
        }
        title = "A MiniLM query every 100 ms, beside 64 callers with passages"
        return await compare_beside(title, contenders, 0.1, 4 if options.quick else 64, options)


async def answered_in_time(call, rate, patience, seconds):
    """How many a second, of Poisson arrivals at this rate."""
    answered = 0

    async def request(due):
        nonlocal answered
        with anyio.move_on_after(due + patience - clock()):
            await call()
            answered += clock() <= due + patience

    gaps, start = np.random.default_rng(0).exponential(1 / rate, int(rate * seconds) + 1), clock()
    async with anyio.create_task_group() as group:
        for due in start + gaps.cumsum():
            if (early := due - clock()) > 0:
                await anyio.sleep(early)
            group.start_soon(request, due)
    return answered / (clock() - start)


async def overload(options):
    path, [passage] = harness.minilm(), load.traffic(1, 1, 0)
    async with opstage.open_runtime() as runtime:
        ours = partial((await runtime.load(path)).run, passage)
        work = partial(peers.session(path, 1, False).run, None, passage)
        limiter = anyio.CapacityLimiter(CORES)
        theirs = partial(anyio.to_thread.run_sync, work, limiter=limiter)
        await harness.closed_loop(ours, CORES, options.seconds / 3)
        full = await harness.closed_loop(ours, CORES, options.seconds / 2)

        async def capacity():
            return (await harness.closed_loop(ours, 2 * CORES, options.seconds / 2)).rate

        turns = {"capacity": capacity}
        for times, (name, call) in itertools.product(
            (2, 10), [("opstage", ours), ("threads", theirs)]
        ):
            arguments = call, times * full.rate, 5 * full.p50, options.seconds * 2 / 3
            turns[name, times] = partial(answered_in_time, *arguments)
        rounds = await harness.interleave(turns, options.rounds)
    limits = rounds.pop("capacity")
    rows = [
        (
            name,
            times,
            f"{harness.median(rates):.1f}",
            f"{harness.median(np.divide(rates, limits).tolist()):.0%}",
        )
        for (name, times), rates in rounds.items()
    ]
    title = f"Overload: a MiniLM passage takes {duration(full.p50)}, and has five times that"
    harness.print_table(title, ("", "times capacity", "answers/s in time", "of capacity"), rows)


async def trickle(options):
    graph = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }""")
    graph.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((512, 512), "f"), "w"))
    models = {
        "One matrix product": (graph.SerializeToString(), {"x": np.ones((64, 512), "f")}),
        "A MiniLM query": (harness.minilm(), harness.tokenize()),
    }

    async def cost(call):
        count, before = int(options.seconds * 3) + 1, time.process_time()
        for _ in range(count):
            await call()
            await anyio.sleep(0.1)
        return (time.process_time() - before) / count

    rows = []
    async with opstage.open_runtime() as runtime:
        for name, (source, inputs) in models.items():
            calls = {
                "own": partial(peers.blocking, peers.session(source, 1, False), inputs),
                "opstage": partial((await runtime.load(source)).run, inputs),
                "default": partial(on_threads(peers.session(source)), inputs),
            }
            for call in calls.values():
                await call()
            costs = await harness.medians(
                {k: partial(cost, v) for k, v in calls.items()}, options.rounds
            )
            rows.append(
                (name, *map(duration, costs.values()), f"{costs['opstage'] / costs['own']:.2f}")
            )
    columns = (
        "",
        "a blocking run on one thread",
        "opstage",
        "a default session",
        "opstage over the run",
    )
    harness.print_table("CPU time for each of ten requests a second", columns, rows)


async def bursts(options):
    path, requests = harness.minilm(), load.traffic(20 if options.quick else 500, 0, 0)
    feed, session = load.Feed(requests), peers.session(path, 1, False)

    async def first_burst():
        async with opstage.open_runtime() as runtime:
            model = await runtime.load(path, batching=load.BATCHING)
            await model.run(feed())
            return await load.closed_loop(lambda: model.run(feed()), feed)

    with ThreadPoolExecutor(CORES) as pool:
        limit = await load.best_offline(session, pool, requests, options)
        rounds = await harness.interleave(
            {"opstage": first_burst, load.LIMIT: limit}, 2 * options.rounds - 1
        )
    rows = [
        (name, f"{harness.median(loads).rate:,.0f}", f"{load.ratio(loads, rounds[load.LIMIT]):.0%}")
        for name, loads in rounds.items()
    ]
    title = f"A new runtime's first burst of {len(requests)} short MiniLM queries, from 64 callers"
    harness.print_table(title, ("", "requests/s", "of the limit"), rows)


def plot(curves, path):
    from matplotlib.figure import Figure

    figure = Figure((5.5 * len(curves), 3.6), layout="constrained")
    for axes, (title, lines) in zip(
        figure.subplots(1, len(curves), squeeze=False)[0], curves.items(), strict=True
    ):
        for name, times in lines.items():
            axes.ecdf(
                np.multiply(times, 1e3), label=name, linestyle="-" if "opstage" in name else ":"
            )
        axes.set(xscale="log", xlabel="Latency, ms", ylabel="Share of requests")
        axes.set_title(title.replace(", beside", ",\nbeside"), fontsize=10)
        axes.legend(fontsize=7, loc="lower right")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)


PARTS = {
    "voice": voice,
    "priority": priority,
    "overload": overload,
    "trickle": trickle,
    "bursts": bursts,
}
