"""The survey tells sound models from unsound ones, and fails when it should."""

import numpy as np
import onnx.parser
import pytest

import opstage
from bench.survey import plain, report
from bench.survey.cases import Case, Traffic, floats
from bench.survey.drive import Result, drive


def case(folder, body):
    path = folder / "model.onnx"
    header = '<ir_version: 10, opset_import: ["": 21]>'
    graph = f"g (float[batch, length] x) => (float[batch, length] y) {{ {body} }}"
    onnx.save(onnx.parser.parse_model(f"{header} {graph}"), path)
    traffic = Traffic(inputs={"x": floats("length")}, options={"pad": "length"}, requests=64)
    return Case("model", "text", path, traffic)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Neg(x)", (True, True)),
        ("y = Softmax<axis=1>(x)", (True, False)),
        ("y = Softmax<axis=0>(x)", (False, False)),
    ],
)
def test_soundness_and_padding_are_measured(tmp_path, body, expected):
    truth = plain.measure(case(tmp_path, body))
    assert (truth.sound, truth.ignores_padding) == expected


async def test_one_answer_that_differs_fails_the_survey(tmp_path):
    model = case(tmp_path, "y = Neg(x)")
    truth = plain.measure(model)
    async with opstage.open_runtime() as runtime:
        right = await drive(runtime, model, truth)
        truth.solos[5]["y"][0, 0] = np.nan
        wrong = await drive(runtime, model, truth)
    assert right.joined
    assert report.failure([right]) is None
    assert wrong.wrong == wrong.answers / len(truth.requests)
    assert report.failure([wrong]) == "wrong answers from model (text)"


def test_nine_in_ten_sound_models_must_join():
    joined = Result("a", "text", True, False, "proved", joined=True)
    refused = Result("b", "text", True, False, "refused")
    assert report.failure([joined] * 9 + [refused, refused._replace(sound=False)]) is None
    assert "only 8 of 9" in report.failure([joined] * 8 + [refused])
