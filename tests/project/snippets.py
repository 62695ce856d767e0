"""Run the examples of a Markdown page, in the working directory: `python snippets.py PAGE`.

docs/contributing.md says how each kind of block is written, and what is checked of it.
"""

import doctest
import io
import re
import socket
import subprocess
import sys
import tempfile
import types
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt

COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n", re.M)
PRINTS = re.compile(r"^ *print\(.*\)  # (.*)", re.M)
MAKE = re.compile(r"(make .*\n)+")
MAKEFILE = Path(__file__).parents[2] / "Makefile"
PORT = re.compile(r"(?:(?<=--port )|(?<=localhost:))8000\b")


class Block(NamedTuple):
    info: str
    text: str
    line: int
    introduction: str
    """The paragraph above it."""

    def mark(self, name):
        found = re.search(rf'\b{name}="([^"]+)"', self.info)
        return found and found[1]

    @property
    def runs(self):
        return self.info in ("python", "console")

    @property
    def file(self):
        """Where the reader saves it."""
        return not self.mark("notest") and self.mark("title")


def blocks(page):
    found, paragraph = [], ""
    for token in MarkdownIt().parse(page.read_text(encoding="utf-8")):
        if token.type == "inline":
            paragraph = token.content
        elif token.type in ("fence", "code_block"):
            found.append(Block(token.info.strip(), token.content, token.map[0] + 1, paragraph))
    return found


def faults(page):
    """What would keep a block from being tested, or a reader from running it."""
    every = blocks(page)
    for at, block in enumerate(every):
        place = f"{page.name}:{block.line}"
        if block.file:
            later = "".join(each.text for each in every[at + 1 :] if each.runs or each.file)
            path = Path(block.file)
            if path.name not in block.introduction:
                yield f"{place}: the paragraph above does not name {path.name}"
            if not re.search(rf"\b({path.stem}|{re.escape(path.parts[0])})\b", later):
                yield f"{place}: no later example uses {path}"
        elif block.info == "python":
            try:
                compile(block.text, place, "exec", dont_inherit=True)
            except SyntaxError as error:
                yield f"{place}: it would not run in a script: {error.msg}"
        elif block.info == "console":
            if not COMMAND.match(block.text):
                yield f"{place}: it does not begin with a `$ ` command"
        elif block.info == "sh" and MAKE.fullmatch(block.text):
            for target in set(re.findall(r"^make ([\w-]+)", block.text, re.M)):
                if f"\n{target}:" not in MAKEFILE.read_text():
                    yield f"{place}: the Makefile has no target {target}"
        elif block.info != "mermaid" and not block.mark("notest"):
            yield f'{place}: it is neither run nor marked notest="REASON"'


def matches(shown, printed):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(shown.strip(), printed.strip(), flags)


def run_python(text, page, line, namespace):
    printed = io.StringIO()
    try:
        with redirect_stdout(printed):
            exec(compile("\n" * line + text, str(page), "exec", dont_inherit=True), namespace)
    finally:
        print(printed.getvalue(), end="")
    for shown in PRINTS.findall(text):
        if not any(matches(shown, each) for each in printed.getvalue().splitlines()):
            raise AssertionError(f"{page}:{line}: it did not print {shown}")


def run_console(text, page, line):
    command = ["bash", "-exo", "pipefail", "-c", "\n".join(COMMAND.findall(text))]
    with tempfile.TemporaryFile("w+") as output:  # A server that goes on would hold a pipe open.
        status = subprocess.call(command, stdout=output)
        output.seek(0)
        print(printed := output.read(), end="")
    if status:
        raise AssertionError(f"{page}:{line}: a command ended with status {status}")
    if (shown := COMMAND.sub("", text).strip()) and not matches(shown, printed):
        raise AssertionError(f"{page}:{line}: the commands did not print\n{shown}")


def run_page(page, namespace):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    for block in blocks(page):
        text = PORT.sub(port, block.text)
        if block.file:
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file).write_text(text, encoding="utf-8")
        elif block.info == "python":
            run_python(text, page, block.line, namespace)
        elif block.info == "console":
            run_console(text, page, block.line)


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())
    runner, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    run_page(Path(sys.argv.pop()), vars(sys.modules["__main__"]))
