"""`python -m bench [NAME] [OPTIONS]` runs `bench/NAME.py`; with no name, `dispatch`.

`all` runs each one that needs neither a GPU nor PyTorch, in a process of its own.
"""

import importlib
import re
import subprocess
import sys
from pathlib import Path


def names():
    paths = sorted(Path(__file__).parent.glob("[!_]*.py"))
    files = [path.stem for path in paths if re.search(r"^def main\(", path.read_text(), re.M)]
    return [*files, "survey"]


def run_all(options):
    failed = []
    for name in names():
        if name not in ("cuda", "survey"):
            print(f"\n# {name}", flush=True)
            if subprocess.call([sys.executable, "-m", "bench", name, *options]):
                failed.append(name)
    return f"failed: {', '.join(failed)}" if failed else None


def run(argv):
    usage = f"usage: python -m bench [NAME] [OPTIONS], where NAME is: all, {', '.join(names())}"
    if argv in (["-h"], ["--help"]):
        return print(usage)
    name, *options = argv if argv and not argv[0].startswith("-") else ["dispatch", *argv]
    if name == "all":
        return run_all(options)
    if name not in names():
        return usage
    return importlib.import_module(f"bench.{name}").main(options)


if __name__ == "__main__":
    sys.exit(run(sys.argv[1:]))
