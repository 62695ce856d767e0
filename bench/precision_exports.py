"""Export public PyTorch models, each with real inputs, for `precision --only public`.

It needs the `survey` extra: `.venv-survey/bin/python -m bench.precision_exports`.
"""

from pathlib import Path

import numpy as np

from bench import harness

FOLDER = Path("build/precision")
MODELS = {
    "intfloat/e5-small-v2": ("AutoModel", "dynamo"),
    "cross-encoder/ms-marco-MiniLM-L6-v2": ("AutoModelForSequenceClassification", "torchscript"),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "AutoModelForSequenceClassification",
        "dynamo",
    ),
    "dslim/bert-base-NER": ("AutoModelForTokenClassification", "torchscript"),
    "google-t5/t5-small": ("T5EncoderModel", "torchscript"),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", "torchscript"),
}
"""The class that reads each, and its exporter."""


def folder_of(repository):
    return FOLDER / repository.split("/")[1]


def export(repository, kind, exporter):
    import torch
    import transformers

    from bench.survey.export import OPSET, Net

    folder = folder_of(repository)
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    names = ["input_ids", "attention_mask"]
    for number, text in enumerate(harness.SENTENCES):
        tokens = tokenizer(text, return_tensors="np")
        np.savez(folder / f"{number}.npz", **{name: tokens[name] for name in names})
    model = getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32)
    model.config.use_cache = False
    module = Net(lambda net, ids, mask: net.model(ids, attention_mask=mask)[0], model=model).eval()
    example = torch.randint(1000, (3, 11)), torch.ones(3, 11, dtype=torch.int64)
    axes = {name: {0: "batch", 1: "length"} for name in names}
    if exporter == "dynamo":
        options = {"dynamic_shapes": (tuple(axes.values()),), "external_data": False}
    else:
        output = axes["input_ids"] if module(*example).ndim == 3 else {0: "batch"}
        options = {"dynamic_axes": axes | {"output": output}}
    torch.onnx.export(
        module,
        example,
        folder / "model.onnx",
        dynamo=exporter == "dynamo",
        input_names=names,
        output_names=["output"],
        opset_version=OPSET,
        verbose=False,
        **options,
    )


if __name__ == "__main__":
    for repository, how in MODELS.items():
        if not (folder_of(repository) / "model.onnx").exists():
            export(repository, *how)
