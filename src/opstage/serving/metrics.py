"""Prometheus metrics. They are read from the runtime at each scrape, so requests pay nothing."""

import itertools
from collections.abc import Iterable, Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from opstage.serving.figures import Figures

CONTENT_TYPE = b"text/plain; version=0.0.4; charset=utf-8"

_BATCH_BOUNDS = [2**power for power in range(11)]
_OUTCOMES = ("completed", "failed", "cancelled", "rejected", "dropped")
_MEMORY = {
    "allocated_bytes": "Memory in use by runs, ops and outputs",
    "peak_allocated_bytes": "The most memory that has been in use",
    "reserved_bytes": "Memory that is in use or cached",
    "weight_bytes": "The size of the weights",
}


class _Scrape(Collector):
    def __init__(self, figures: Figures) -> None:
        self.responses, self.versions, self.stats = (
            figures.responses,
            figures.versions,
            figures.stats,
        )
        self.memory, self.memories = figures.memory, figures.memories
        self.resident, self.resident_bytes = figures.resident, figures.resident_bytes

    def collect(self) -> Iterator[Metric]:
        yield from self._counters()
        yield _gauge("model_version", "The version that serves", self.versions)
        for key, text in ("queue_depth", "Requests that wait"), ("running", "Runs in progress"):
            yield _gauge(key, text, {name: getattr(s, key) for name, s in self.stats.items()})
        yield from self._histograms()
        yield from self._sleep()
        for key, text in _MEMORY.items():
            values = {name: getattr(memory, key) for name, memory in self.memories.items()}
            yield _gauge(f"model_{key}", text, values)
            if self.memory:
                yield GaugeMetricFamily(f"opstage_{key}", text, getattr(self.memory, key))

    def _counters(self) -> Iterator[Metric]:
        family = CounterMetricFamily("opstage_http_responses", "HTTP responses", labels=["status"])
        for status, count in sorted(self.responses.items()):
            family.add_metric([str(status)], count)
        yield family
        labels = ["model", "outcome"]
        family = CounterMetricFamily("opstage_requests", "Requests that have ended", labels=labels)
        for (name, stats), outcome in itertools.product(self.stats.items(), _OUTCOMES):
            family.add_metric([name, outcome], getattr(stats, outcome))
        yield family

    def _sleep(self) -> Iterator[Metric]:
        yield _gauge("model_resident", "The processes that have it in memory", self.resident)
        text = "The weights in memory, with shared bytes once in each process"
        yield GaugeMetricFamily("opstage_resident_bytes", text, self.resident_bytes)
        sleeps = CounterMetricFamily("opstage_sleeps", "Times it went to sleep", labels=["model"])
        text = "How long each waking took"
        wakes = HistogramMetricFamily("opstage_wake_seconds", text, labels=["model"])
        for name, stats in self.stats.items():
            if (latency := stats.wake_latency).count:
                sleeps.add_metric([name], stats.sleeps)
                buckets = _buckets(latency.bounds, itertools.accumulate(latency.counts))
                wakes.add_metric([name], buckets, latency.total)
        yield from (sleeps, wakes)

    def _histograms(self) -> Iterator[Metric]:
        queue, run, rows = (
            HistogramMetricFamily(f"opstage_{key}", text, labels=["model"])
            for key, text in (
                ("queue_seconds", "How long each request waited"),
                ("run_seconds", "How long each run took"),
                ("batch_size", "The rows in each run"),
            )
        )
        by_priority = HistogramMetricFamily(
            "opstage_priority_queue_seconds",
            "The same wait, by priority",
            labels=["model", "priority"],
        )
        for name, stats in self.stats.items():
            if not (self.resident.get(name, True) or stats.run_latency.count):
                continue  # Thousands may never have woken.
            waits = stats.queue_latency_by_priority.items()
            for family, labels, latency in (
                (queue, [name], stats.queue_latency),
                (run, [name], stats.run_latency),
                *((by_priority, [name, priority], each) for priority, each in waits if each.count),
            ):
                buckets = _buckets(latency.bounds, itertools.accumulate(latency.counts))
                family.add_metric(labels, buckets, latency.total)
            sizes = stats.batch_sizes.items()
            runs = [sum(n for size, n in sizes if size <= bound) for bound in _BATCH_BOUNDS]
            buckets = _buckets(_BATCH_BOUNDS, [*runs, sum(stats.batch_sizes.values())])
            rows.add_metric([name], buckets, sum(size * n for size, n in sizes))
        yield from (queue, by_priority, run, rows)


def render(figures: Figures) -> bytes:
    """The metrics in Prometheus's text format."""
    return generate_latest(_Scrape(figures))


def _gauge(key: str, text: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(f"opstage_{key}", text, labels=["model"])
    for name, value in values.items():
        family.add_metric([name], value)
    return family


def _buckets(bounds: Iterable[float], counts: Iterable[int]) -> list[tuple[str, float]]:
    return list(zip([*(repr(float(bound)) for bound in bounds), "+Inf"], counts, strict=True))
