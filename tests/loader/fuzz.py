"""Fuzz our parsers with atheris: `python -m tests.loader.fuzz elf|model -max_total_time=600`.

The checks are those that test_elf.py and test_wire.py run on seeded damage.
"""

import sys
import tempfile
from pathlib import Path

import atheris


def main(kind, *flags):
    with atheris.instrument_imports(include=["opstage.loader"]):
        from tests.loader.graph import test_wire
        from tests.loader.libraries import test_elf

    target, samples = {
        "elf": (test_elf.check_bytes, lambda: [path.read_bytes() for path in test_elf.samples()]),
        "model": (test_wire.check_bytes, test_wire.samples),
    }[kind]
    corpus = tempfile.mkdtemp(prefix=f"opstage-fuzz-{kind}-")
    for number, sample in enumerate(samples()):
        Path(corpus, str(number)).write_bytes(sample)
    atheris.Setup([kind, corpus, f"-artifact_prefix={corpus}/", "-timeout=20", *flags], target)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
