"""Batch many real models, and count those that are proved, tried, refused and wrong.

It fails if any answer is wrong, if fewer than 90% of the sound models join, or if a quantized
model does not join with `allow_inexact=True`.
"""

import argparse
import asyncio
import logging
import re
from pathlib import Path

import opstage
from bench import harness
from bench.survey import drive, plain, report


def main(argv: list[str]) -> str | None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for names, such as 'bert.dynamo'")
    parser.add_argument("--folder", type=Path, help="where exports are kept, if not under build/")
    options = parser.parse_args(argv)
    logging.getLogger("opstage").setLevel(logging.ERROR)  # Each model's line has its warning.
    print(harness.hardware())
    return asyncio.run(survey(re.compile(options.only), options.folder))


async def survey(only: re.Pattern[str], folder: Path | None) -> str | None:
    from bench.survey import catalogue, inexact  # These import PyTorch.

    folder, results = folder or catalogue.default_folder(), []
    async with opstage.open_runtime() as runtime:
        for case in catalogue.cases(folder, lambda name: bool(only.search(name))):
            results.append(await drive.drive(runtime, case, plain.measure(case)))
            print(report.line(results[-1]), flush=True)
        if not results:
            return f"no model's name matches {only.pattern!r}"
        report.summarize(results)
        stopped = await inexact.measure(runtime) if only.search("minilm_quantized.public") else None
    return report.failure(results) or stopped
