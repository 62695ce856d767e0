"""What a trace records, and how it is written in Chrome's trace format, which Perfetto opens."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import msgspec

MAX_SPANS = 250_000
_LANES_FROM = 1 << 22
"""Past every process number, since Perfetto takes a thread with one for that process's own."""


class Track(msgspec.Struct, frozen=True):
    """One process's part of a trace."""

    title: str
    pid: int
    spans: list[tuple[str, str, int, str | None, int, int]]
    """A name, a model, a stream (0 for a wait in a queue) and its key, a start and an end."""
    dropped: int


def write_trace(file: BinaryIO, tracks: Sequence[Track], origin: int) -> int:
    """Returns how many spans were left out for the limit. Times are monotonic nanoseconds."""
    kept, dropped, room = [], 0, MAX_SPANS
    for track in tracks:
        # Spans from before the origin are another trace's, from a worker that was stuck.
        spans = [span for span in track.spans if span[-1] >= origin]
        kept.append(msgspec.structs.replace(track, spans=spans[:room]))
        dropped, room = dropped + track.dropped + len(spans[room:]), room - len(spans[:room])
    file.write(b'{"otherData":{"dropped_spans":%d},"traceEvents":[' % dropped)
    for index, event in enumerate(_events(kept, origin)):
        file.write((b",\n" if index else b"\n") + msgspec.json.encode(event))
    file.write(b"\n]}\n")
    return dropped


def _events(tracks: Sequence[Track], origin: int) -> Iterator[dict[str, Any]]:
    lanes: dict[tuple[int, int], int] = {}
    for title, pid, spans, _ in map(msgspec.structs.astuple, tracks):
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": title}}
        for number, (name, model, stream, key, start, end) in enumerate(spans):
            start, common = max(start - origin, 0) / 1e3, {"name": name, "cat": model, "pid": pid}
            end = max((end - origin) / 1e3, start)
            if not stream:  # Waits overlap, which only asynchronous events may.
                common |= {"name": f"{model}: {name}", "tid": pid, "id": f"{pid}.{number}"}
                yield from ({"ph": "b", "ts": start, **common}, {"ph": "e", "ts": end, **common})
                continue
            if (lane := lanes.get((pid, stream))) is None:
                lane = lanes[pid, stream] = _LANES_FROM + len(lanes)
                args = {"name": f"{model}: {'main' if key is None else key} (stream {stream})"}
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": lane, "args": args}
            yield {"ph": "X", "tid": lane, "ts": start, "dur": end - start, **common}
