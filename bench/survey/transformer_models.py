"""Architectures of the `transformers` library, with tiny sizes and random weights."""

from typing import Any

import transformers
from torch import nn

from bench.survey.cases import VOCABULARY, Traffic, floats, ids, mask
from bench.survey.export import Architecture, Net

# The usual weights, of deviation 0.02, are so small that attention would hardly show in an answer.
SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 48,
    "initializer_range": 0.2,
}
TEXT = SMALL | {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DECODER = TEXT | {"use_cache": False}
GROUPED = DECODER | {"num_key_value_heads": 2}
PATCHES = SMALL | {"image_size": 32, "patch_size": 8}
TRANSLATOR = {
    "vocab_size": VOCABULARY,
    "d_model": 32,
    "init_std": 0.2,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
} | {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 4, "ffn_dim": 48}.items()
}
WAVES = SMALL | {
    "conv_dim": (16, 16),
    "conv_stride": (5, 4),
    "conv_kernel": (10, 4),
    "num_conv_pos_embeddings": 8,
    "num_conv_pos_embedding_groups": 2,
}
# Dynamo cannot export the default attention of a model that adds a learned bias to it.
EAGER = {"attn_implementation": "eager"}

TOKENS = Traffic(
    inputs={"input_ids": ids("length"), "attention_mask": mask()}, options={"pad": "length"}
)
PAIRS = Traffic(
    inputs={**TOKENS.inputs, "decoder_input_ids": ids("target")},
    sizes={"target": (4, 6)},
    options={"pad": "length"},
)
IMAGES = Traffic(inputs={"pixel_values": floats(3, 32, 32)})
AUDIO = Traffic(inputs={"input_values": floats("samples")}, sizes={"samples": (400, 640)})
SPEECH = Traffic(
    inputs={
        "input_features": floats(16, 40),
        "decoder_input_ids": ids("target"),
        "decoder_attention_mask": mask("target"),
    },
    sizes={"target": (4, 6)},
)


def model(
    name: str, kind: str, traffic: Traffic, sizes: dict[str, Any], outputs: int = 1, **more: Any
) -> Architecture:
    """The class of that name in `transformers`, giving its first outputs."""

    def forward(net: Net, *inputs: Any) -> Any:
        return net.inner(**dict(zip(traffic.inputs, inputs, strict=True)))[:outputs]

    def build() -> nn.Module:
        made = getattr(transformers, kind)
        return Net(forward, inner=made(made.config_class(**sizes | more)))

    return Architecture(name, build, traffic)


ARCHITECTURES = [
    model("bert", "BertModel", TOKENS, TEXT, outputs=2),
    model("distilbert", "DistilBertForSequenceClassification", TOKENS, TEXT, hidden_dim=48),
    model("roberta", "RobertaForQuestionAnswering", TOKENS, TEXT, outputs=2),
    model("albert", "AlbertForMaskedLM", TOKENS, TEXT, embedding_size=16),
    model("electra", "ElectraForTokenClassification", TOKENS, TEXT, embedding_size=16),
    model("mpnet", "MPNetModel", TOKENS, TEXT, pad_token_id=1),
    model("deberta_v2", "DebertaV2Model", TOKENS, TEXT, relative_attention=True,
          pos_att_type=["p2c", "c2p"], position_buckets=8),
    model("modernbert", "ModernBertModel", TOKENS, TEXT, local_attention=8, cls_token_id=1,
          sep_token_id=2),
    model("clip_text", "CLIPTextModel", TOKENS, TEXT, outputs=2),
    model("gpt2", "GPT2LMHeadModel", TOKENS, {"n_embd": 32, "n_layer": 2, "n_head": 4},
          vocab_size=VOCABULARY, use_cache=False, initializer_range=0.2),
    model("gpt_neox", "GPTNeoXForCausalLM", TOKENS, DECODER),
    model("llama", "LlamaForCausalLM", TOKENS, GROUPED),
    model("qwen2_classifier", "Qwen2ForSequenceClassification", TOKENS, GROUPED),
    model("bloom", "BloomForCausalLM", TOKENS, {"hidden_size": 32, "n_layer": 2, "n_head": 4},
          vocab_size=VOCABULARY, use_cache=False, initializer_range=0.2),
    model("t5", "T5ForConditionalGeneration", PAIRS, {"d_model": 32, "d_kv": 8, "d_ff": 48},
          num_layers=1, num_heads=4, vocab_size=VOCABULARY, use_cache=False, **EAGER),
    model("bart", "BartForConditionalGeneration", PAIRS, TRANSLATOR),
    model("vit", "ViTForImageClassification", IMAGES, PATCHES),
    model("dinov2", "Dinov2Model", IMAGES, PATCHES, image_size=48),
    model("swin", "SwinModel", IMAGES, {"image_size": 32, "patch_size": 2, "embed_dim": 8},
          depths=[2, 1], num_heads=[2, 2], window_size=4, initializer_range=0.2, **EAGER),
    model("resnet", "ResNetForImageClassification", IMAGES, {"embedding_size": 8},
          hidden_sizes=[16, 32], depths=[1, 1]),
    model("convnext", "ConvNextModel", IMAGES, {"num_stages": 2, "initializer_range": 0.2},
          hidden_sizes=[8, 16], depths=[1, 1], layer_scale_init_value=1.0, outputs=2),
    model("mobilenet_v2", "MobileNetV2Model", IMAGES, {"depth_multiplier": 0.1}, image_size=32,
          initializer_range=0.3),
    model("segformer", "SegformerForSemanticSegmentation", IMAGES, {"num_encoder_blocks": 2},
          depths=[1, 1], sr_ratios=[2, 1], hidden_sizes=[8, 16], patch_sizes=[7, 3],
          strides=[4, 2], num_attention_heads=[1, 2], mlp_ratios=[2, 2], decoder_hidden_size=16,
          initializer_range=0.2),
    model("wav2vec2", "Wav2Vec2ForCTC", AUDIO, WAVES),
    model("whisper", "WhisperForConditionalGeneration", SPEECH, TRANSLATOR, num_mel_bins=16,
          max_source_positions=20),
]  # fmt: skip
