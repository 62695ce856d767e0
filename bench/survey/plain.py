"""What plain ONNX Runtime says of a model: its solo answers, and whether joining keeps them."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, RuntimeException

from bench.survey.cases import Case, Request

Answer = dict[str, np.ndarray]

TOLERANCE = 1e-4
"""Of an output's largest value. Kernels round differently for batches of different sizes."""
JOINED = 8
"""Requests in a batch that is joined here."""


def difference(answer: Answer, solo: Answer) -> float:
    """The largest difference in any output, as a share of the largest value in that output."""
    if answer.keys() != solo.keys():
        return math.inf
    worst = 0.0
    for name, expected in solo.items():
        got = answer[name]
        if (got.shape, got.dtype) != (expected.shape, expected.dtype):
            return math.inf
        if not np.array_equal(got, expected):
            share = np.abs(got - expected).max() / max(np.abs(expected).max(), 1e-30)
            worst = max(worst, float(np.nan_to_num(share, nan=math.inf)))
    return worst


class Plain:
    def __init__(self, case: Case) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        self.session = onnxruntime.InferenceSession(case.path, options)
        self.outputs = case.traffic.outputs or [out.name for out in self.session.get_outputs()]
        self.shared = case.traffic.options.get("shared", ())
        self.pad = case.traffic.options.get("pad")

    def run(self, request: Request) -> Answer:
        return dict(zip(self.outputs, self.session.run(self.outputs, request), strict=True))

    def batches(self, requests: list[Request], padded: bool) -> Iterator[list[int]]:
        """The numbers of requests whose shapes let them be joined."""
        groups = defaultdict(list)
        for number, request in enumerate(requests):
            shapes = tuple(
                size
                for spec in self.session.get_inputs()
                for axis, size in zip(spec.shape[1:], request[spec.name].shape[1:], strict=True)
                if not (padded and axis == self.pad)
            )
            groups[shapes].append(number)
        for group in groups.values():
            yield from (group[start : start + JOINED] for start in range(0, len(group), JOINED))

    def join(self, requests: list[Request]) -> Request:
        def stack(arrays: list[np.ndarray]) -> np.ndarray:
            shapes = np.array([array.shape for array in arrays])
            missing = shapes.max(axis=0) - shapes
            missing[:, 0] = 0
            widths = np.stack([np.zeros_like(missing), missing], axis=-1)
            return np.concatenate([np.pad(*pair) for pair in zip(arrays, widths, strict=True)])

        return {
            name: first if name in self.shared else stack([request[name] for request in requests])
            for name, first in requests[0].items()
        }

    def keeps_answers(self, requests: list[Request], solos: list[Answer], padded: bool) -> bool:
        for batch in self.batches(requests, padded):
            try:
                joined = self.run(self.join([requests[number] for number in batch]))
            except (Fail, InvalidArgument, RuntimeException):
                return False
            start = 0
            for number in batch:
                rows = slice(start, start := start + len(next(iter(requests[number].values()))))
                part = {}
                for name, solo in solos[number].items():
                    trim = map(slice, solo.shape[1:]) if padded else ()
                    part[name] = joined[name][rows, *trim] if solo.size else joined[name]
                if difference(part, solos[number]) > TOLERANCE:
                    return False
        return True


class Truth(NamedTuple):
    requests: list[Request]
    solos: list[Answer]
    sound: bool
    """Requests of equal shape get their solo answers when they are joined."""
    ignores_padding: bool
    """It is sound, is to be padded, and padded requests get their solo answers too."""


def measure(case: Case) -> Truth:
    plain, requests = Plain(case), case.traffic.sample()
    solos = [plain.run(request) for request in requests]
    sound = plain.keeps_answers(requests, solos, padded=False)
    padded = sound and plain.pad is not None and plain.keeps_answers(requests, solos, padded=True)
    return Truth(requests, solos, sound, padded)
