"""Write SmolLM2-135M-Instruct's published weights as an ONNX graph with GroupQueryAttention."""

import json
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
from huggingface_hub import hf_hub_download

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
FOLDER = Path("build/smollm2")


def read_config():
    return json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_text())


def read_weights():
    data = Path(hf_hub_download(REPOSITORY, "model.safetensors")).read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    entries = json.loads(data[8:start])
    entries.pop("__metadata__", None)
    return {
        name.removeprefix("model.").removesuffix(".weight"): np.ndarray(
            entry["shape"], ml_dtypes.bfloat16, data, start + entry["data_offsets"][0]
        )
        for name, entry in entries.items()
    }


def build(config, weights):
    heads, shared = config["num_attention_heads"], config["num_key_value_heads"]
    width, epsilon = config["hidden_size"] // heads, f"epsilon = {config['rms_norm_eps']:f}"
    rates = config["rope_theta"] ** -(np.arange(0, width, 2) / width)
    angles = np.outer(np.arange(config["max_position_embeddings"]), rates)
    words = weights["embed_tokens"]
    tensors = {"words": words, "head": words.T, "cos": np.cos(angles), "sin": np.sin(angles)}
    layers, caches, count = [], [], config["num_hidden_layers"]
    for n in range(count):
        own = {k.split(".")[-1]: v for k, v in weights.items() if k.startswith(f"layers.{n}.")}
        tensors |= {f"{p}{n}": own[f"{p}_proj"].T for p in ("o", "gate", "up", "down")}
        tensors[f"qkv{n}"] = np.concatenate([own[f"{p}_proj"] for p in "qkv"]).T
        tensors[f"norm{n}"] = own["input_layernorm"]
        tensors[f"inner{n}"] = own["post_attention_layernorm"]
        caches += f"{n}.key", f"{n}.value"
        layers.append(f"""
            packed{n} = MatMul(x{n}, qkv{n})
            mixed{n}, "present.{n}.key", "present.{n}.value" = com.microsoft.GroupQueryAttention
                <num_heads = {heads}, kv_num_heads = {shared}, do_rotary = 1>
                (packed{n}, "", "", "past_key_values.{n}.key", "past_key_values.{n}.value",
                 ends, total, cos, sin)
            heard{n} = MatMul(mixed{n}, o{n})
            y{n}, "", "", middle{n} = com.microsoft.SkipSimplifiedLayerNormalization
                <{epsilon}> (h{n}, heard{n}, inner{n})
            g{n} = MatMul(y{n}, gate{n})
            u{n} = MatMul(y{n}, up{n})
            s{n} = com.microsoft.QuickGelu<alpha = 1.0>(g{n})
            product{n} = Mul(s{n}, u{n})
            thought{n} = MatMul(product{n}, down{n})
            x{n + 1}, "", "", h{n + 1} = com.microsoft.SkipSimplifiedLayerNormalization
                <{epsilon}> (middle{n}, thought{n}, norm{n + 1})""")
    tensors[f"norm{count}"] = weights["norm"]

    def declare(family, length):
        kind = f"float[batch, {shared}, {length}, {width}]"
        return ", ".join(f'{kind} "{family}.{name}"' for name in caches)

    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        llama (int64[batch, length] input_ids, int64[batch, seen] attention_mask,
               {declare("past_key_values", "past")})
        => (float[batch, length, {len(words)}] logits, {declare("present", "seen")}) {{
            one = Constant<value = int64[1] {{1}}>()
            second = Constant<value = int64 {{1}}>()
            counts = ReduceSum<keepdims = 0>(attention_mask, one)
            lasts = Sub(counts, one)
            ends = Cast<to = 6>(lasts)
            shape = Shape(attention_mask)
            columns = Gather(shape, second)
            total = Cast<to = 6>(columns)
            h0 = Gather(words, input_ids)
            x0 = SimplifiedLayerNormalization<{epsilon}>(h0, norm0)
            {"".join(layers)}
            logits = MatMul(x{count}, head)
        }}""")
    for name, values in tensors.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(values), name))
    return model


def exported(folder=FOLDER):
    """The model's path. The first call downloads 270 MB, and writes 650 MB."""
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            model = build(read_config(), read_weights())
            onnx.save(model, draft / "model.onnx", save_as_external_data=True, location="weights")
            draft.rename(folder)
    return folder / "model.onnx"
