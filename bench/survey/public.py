"""Published ONNX files, and what people commonly make of one of them."""

from collections.abc import Callable, Iterator
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import onnx
from onnxruntime.transformers import optimizer

from bench import harness
from bench.survey.cases import Case, Input, Traffic, cached, constant, floats, ids, mask
from opstage.loader.hub import local_path

MINILM = Traffic(
    inputs={
        "input_ids": ids("length", low=1000, high=30000),
        "attention_mask": mask(),
        "token_type_ids": constant(0, "batch", "length"),
    },
    options={"pad": "sequence_length"},
    requests=48,
)
WHISPER_ENCODER = Traffic(
    inputs={"input_features": floats(80, 3000)},
    outputs=["last_hidden_state"],  # The others are attention weights, 216 MB a row.
    requests=6,
    most_rows=1,
)
PIPER = Traffic(
    inputs={
        "input": ids(12),
        "input_lengths": constant(12, "batch"),
        "scales": Input((3,), lambda *_: np.array([0, 1, 0], np.float32)),  # No noise.
    },
    options={"shared": ["scales"]},
    requests=6,
)
KOKORO = Traffic(
    inputs={"input_ids": ids(4), "style": floats(256), "speed": constant(np.float32(2), 1)},
    options={"shared": ["speed"]},
    requests=2,
    most_rows=1,
)
SILERO = Traffic(
    inputs={
        "input": floats(576),
        "state": floats()._replace(shape=(2, "batch", 128)),
        "sr": constant(16000),
    },
    options={"shared": ["sr"]},
)


def whisper_decoder(later: bool) -> Traffic:
    """A later step gives its encoder's cache back with no elements, and the first is given none."""
    lengths = {"decoder": 3, "encoder": 20} if later else {"decoder": 0, "encoder": 0}
    past = {
        f"past_key_values.{layer}.{side}.{part}": floats(6, length, 64)
        for layer in range(4)
        for side, length in lengths.items()
        for part in ("key", "value")
    }
    step = {"input_ids": ids(1 if later else 3), "encoder_hidden_states": floats(20, 384)}
    return Traffic(
        inputs={**step, **past, "use_cache_branch": constant(later, 1)},
        options={"shared": ["use_cache_branch"]},
        requests=32,
    )


def fuse(path: Path) -> None:
    """MiniLM with ONNX Runtime's fused ops, such as `Attention`."""
    optimizer.optimize_model(harness.minilm(), opt_level=0).save_model_to_file(str(path))


def add_unmasked_mean(path: Path) -> None:
    model = onnx.load(harness.minilm())
    mean = onnx.helper.make_node(
        "ReduceMean", ["last_hidden_state"], ["mean"], axes=[1], keepdims=0
    )
    model.graph.node.append(mean)
    model.graph.output[0].CopyFrom(
        onnx.helper.make_tensor_value_info("mean", onnx.TensorProto.FLOAT, ["batch_size", 384])
    )
    onnx.save(model, path)


def cases(folder: Path, wanted: Callable[[str], bool]) -> Iterator[Case]:
    minilm, whisper = "Xenova/all-MiniLM-L6-v2", "Xenova/whisper-tiny"
    decoder = whisper, "onnx/decoder_model_merged.onnx"
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    for name, repository, file, traffic in (
        ("minilm", minilm, "onnx/model.onnx", MINILM),
        ("minilm_quantized", minilm, "onnx/model_quantized.onnx", MINILM),
        ("whisper_encoder", whisper, "onnx/encoder_model.onnx", WHISPER_ENCODER),
        ("whisper_first_step", *decoder, whisper_decoder(later=False)),
        ("whisper_later_step", *decoder, whisper_decoder(later=True)),
        ("piper", "rhasspy/piper-voices", voice, PIPER),
        ("kokoro", "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model_quantized.onnx", KOKORO),
    ):
        if wanted(name):
            yield Case(name, "public", Path(local_path(f"hf://{repository}/{file}")), traffic)
    if wanted("silero_vad"):
        path = distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
        yield Case("silero_vad", "public", Path(str(path)), SILERO)
    for name, write in ("minilm_fused", fuse), ("minilm_unmasked_mean", add_unmasked_mean):
        if wanted(name):
            yield Case(name, "public", cached(folder / f"{name}.public.onnx", write), MINILM)
