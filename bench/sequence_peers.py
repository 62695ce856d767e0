"""Steps with the state carried by hand. Each takes a session and its rows, and is then called."""

import json
from functools import cache as remember

import numpy as np
from onnxruntime import OrtValue

from bench.harness import CORES
from examples.streamed_text.export import read_config
from examples.streamed_text.main import CAPACITY
from opstage.loader.hub import local_path


def noise(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def silero_inputs(rows):
    return {"input": noise(rows, 576) / 10, "sr": np.array(16_000)}


class BoundSilero:
    """Two bindings take turns, so that each writes the state that the other reads."""

    def __init__(self, session, rows):
        self.session, self.bindings = session, [session.io_binding(), session.io_binding()]
        shapes = (2, len(rows), 128), (2, len(rows), 128), (len(rows), 1)
        self.arrays = silero_inputs(len(rows)), [np.zeros(shape, np.float32) for shape in shapes]
        *states, output = map(OrtValue.ortvalue_from_numpy, self.arrays[1])
        for turn, binding in enumerate(self.bindings):
            for name, array in self.arrays[0].items():
                binding.bind_cpu_input(name, array)
            binding.bind_ortvalue_input("state", states[turn])
            binding.bind_ortvalue_output("stateN", states[1 - turn])
            binding.bind_ortvalue_output("output", output)

    def __call__(self):
        self.session.run_with_iobinding(self.bindings[0])
        self.bindings.reverse()


@remember
def cache(position):
    return noise(1, 3, position, 64)


class BoundDecoder:
    """Each row is a position. The caches are bound as inputs and as outputs, and never copied."""

    def __init__(self, session, rows):
        self.session, self.binding = session, session.io_binding()
        self.positions = np.array(rows)[:, None]
        self.ids, self.arrays = self.positions.copy(), []
        for info in session.get_inputs()[2:]:
            self.arrays.append(array := np.zeros((len(rows), 3, CAPACITY, 64), np.float32))
            for row, position in enumerate(rows):
                array[row, :, :position] = cache(position)
            value = OrtValue.ortvalue_from_numpy(array)
            self.binding.bind_ortvalue_input(info.name, value)
            self.binding.bind_ortvalue_output(
                info.name.replace("past_key_values", "present"), value
            )
        self.logits = np.empty((len(rows), 1, session.get_outputs()[0].shape[2]), np.float32)
        self.binding.bind_ortvalue_output("logits", OrtValue.ortvalue_from_numpy(self.logits))

    def __call__(self):
        mask = np.int64(np.arange(self.positions.max() + 1) <= self.positions)
        self.binding.bind_cpu_input("input_ids", self.ids)
        self.binding.bind_cpu_input("attention_mask", mask)
        self.session.run_with_iobinding(self.binding)
        self.ids = self.logits.argmax(-1)
        self.positions += 1


def genai_models(path):
    """The same file in onnxruntime-genai, on one thread and on all."""
    import onnxruntime_genai as genai

    config, models = read_config(), []
    for threads in 1, CORES:
        decoder = {
            "filename": path.name,
            "session_options": {"intra_op_num_threads": threads, "provider_options": []},
            "head_size": config["hidden_size"] // config["num_attention_heads"],
            **{
                key: config[key]
                for key in (
                    "hidden_size",
                    "num_attention_heads",
                    "num_hidden_layers",
                    "num_key_value_heads",
                )
            },
        }
        model = {"type": "llama", "context_length": CAPACITY, "decoder": decoder}
        model |= {key: config[key] for key in ("vocab_size", "eos_token_id", "pad_token_id")}
        # With the least length at the most, it never stops early.
        search = {"past_present_share_buffer": True, "max_length": CAPACITY, "min_length": CAPACITY}
        path.with_name("genai_config.json").write_text(
            json.dumps({"model": model, "search": search})
        )
        models.append(genai.Model(str(path.parent)))
    return models


@remember
def _generator(model, position):
    import onnxruntime_genai as genai

    generator = genai.Generator(model, genai.GeneratorParams(model))
    generator.append_tokens(np.arange(100, 100 + position, dtype=np.int32))
    return generator


def genai_step(model, rows):
    (position,) = rows
    generator = _generator(model, position)
    generator.rewind_to(position - 1)
    generator.append_tokens(np.array([position], np.int32))
    return generator.generate_next_token


def whisper_decoder():
    return local_path("hf://Xenova/whisper-tiny/onnx/decoder_model_merged.onnx")


class Whisper:
    """Each row is a prompt's length, all equal. The caches stay in ONNX Runtime's own values."""

    @staticmethod
    def first_inputs(rows, length):
        ids = np.full((rows, length), 50258)
        return {"input_ids": ids, "encoder_hidden_states": noise(rows, 1500, 384)}

    def __init__(self, session, rows):
        self.session, inputs = session, self.first_inputs(len(rows), rows[0])
        self.names = [info.name for info in session.get_outputs() if "present" in info.name]
        empty = np.zeros((len(rows), 6, 0, 64), np.float32)
        self.feed = {}
        self._give(inputs | {self._fed(name): empty for name in self.names}, False)
        self()
        self.names = [name for name in self.names if "decoder" in name]
        self._give({"encoder_hidden_states": np.zeros((len(rows), 0, 384), np.float32)})

    def __call__(self):
        logits, *caches = self.session.run_with_ort_values(["logits", *self.names], self.feed)
        self.feed.update(zip(map(self._fed, self.names), caches, strict=True))
        self._give({"input_ids": logits.numpy()[:, -1:].argmax(-1)})

    def _give(self, arrays, later=True):
        arrays |= {"use_cache_branch": np.array([later])}
        self.feed |= {name: OrtValue.ortvalue_from_numpy(array) for name, array in arrays.items()}

    @staticmethod
    def _fed(name):
        return name.replace("present", "past_key_values")
