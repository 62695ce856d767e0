"""Every model of the survey. This needs the `survey` extra."""

import hashlib
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path

from bench.survey import public, torch_models, transformer_models
from bench.survey.cases import Case
from bench.survey.export import EXPORTERS, exported

ARCHITECTURES = torch_models.ARCHITECTURES + transformer_models.ARCHITECTURES


def default_folder() -> Path:
    """A new one whenever a package or a source that the files are made from has changed."""
    here = Path(__file__).parent
    recipe = [version(name) for name in ("torch", "transformers", "onnxscript", "onnxruntime")]
    for name in "cases", "export", "public", "torch_models", "transformer_models":
        recipe.append((here / f"{name}.py").read_text())
    digest = hashlib.sha256(repr(recipe).encode()).hexdigest()
    return here.parent.parent / "build" / "survey" / digest[:12]


def cases(folder: Path, wanted: Callable[[str], bool]) -> Iterator[Case]:
    """Each is exported or downloaded when its turn comes. `wanted` is given "name.source"."""
    folder.mkdir(parents=True, exist_ok=True)
    for architecture in ARCHITECTURES:
        for exporter in EXPORTERS:
            if wanted(f"{architecture.name}.{exporter}"):
                yield exported(architecture, exporter, folder)
    yield from public.cases(folder, lambda name: wanted(f"{name}.public"))
