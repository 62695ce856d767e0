"""`opstage serve`"""

import logging
from pathlib import Path
from typing import Annotated

import typer

from opstage.cli.console import printable
from opstage.cli.options import Trust, trusted
from opstage.errors import OpstageError
from opstage.loader.store.cache import parse_size


def command(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="A folder of NAME.onnx and NAME.opstage files.")
    ],
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free port.")] = 8000,
    reuse_port: Annotated[
        bool, typer.Option("--reuse-port", help="Share the port with other processes that ask to.")
    ] = False,
    workers: Annotated[
        int, typer.Option(min=1, max=1024, metavar="N", help="Serve from this many processes.")
    ] = 1,
    trust: Trust = None,
    watch: Annotated[
        bool, typer.Option("--watch", help="Load, swap and unload models as their files change.")
    ] = False,
    allow_load: Annotated[
        bool, typer.Option("--allow-load", help="Let clients load and unload the folder's models.")
    ] = False,
    strict: Annotated[
        bool, typer.Option("--strict", help="Do not start unless every model loads.")
    ] = False,
    lazy: Annotated[
        bool, typer.Option("--lazy", help="Let each model sleep until it gets a request.")
    ] = False,
    weight_limit: Annotated[
        str | None,
        typer.Option(metavar="SIZE", help="A worker's most weights in memory, as in 2GB."),
    ] = None,
    threads: Annotated[
        int | None,
        typer.Option(min=1, help="A worker's most runs at a time. By default, its share of cores."),
    ] = None,
    device: Annotated[str, typer.Option(help="The device to run on.")] = "cpu",
    max_body_size: Annotated[
        int, typer.Option(min=1, metavar="BYTES", help="Refuse larger requests.")
    ] = 64 << 20,
    max_body_memory: Annotated[
        int, typer.Option(min=1, metavar="BYTES", help="What a worker's large bodies may hold.")
    ] = 512 << 20,
    max_sequences: Annotated[
        int, typer.Option(min=1, metavar="N", help="The most open sequences in a worker.")
    ] = 1024,
    sequence_timeout: Annotated[
        int, typer.Option(min=1, metavar="SECONDS", help="End a sequence that is idle this long.")
    ] = 60,
    drain_timeout: Annotated[
        int, typer.Option(min=0, metavar="SECONDS", help="How long SIGTERM waits for requests.")
    ] = 30,
) -> None:
    """Serve a folder's models over HTTP, by the Open Inference Protocol.

    Each NAME.onnx or NAME.opstage is served as NAME. An optional NAME.toml gives its ops, batching
    and limits.

    \b
    Examples:
      opstage serve models --port 8000
      opstage serve models --watch --trust
      opstage serve models --lazy --weight-limit 2GB
    """
    if allow_load and reuse_port:
        raise OpstageError(
            "with --reuse-port, a load over HTTP would reach only one of the processes; use "
            "--workers in its place, or --watch in place of --allow-load"
        )
    try:
        from opstage.serving import server, supervisor
    except ModuleNotFoundError as error:
        raise OpstageError(str(error)) from None
    start_log()
    digests = trusted(trust)
    settings = server.Settings(
        folder=str(folder),
        host=host,
        port=port,
        reuse_port=reuse_port,
        workers=workers,
        trust=digests if isinstance(digests, bool) else list(digests),
        allow_load=allow_load,
        watch=watch,
        strict=strict,
        threads=threads,
        device=device,
        max_body_size=max_body_size,
        max_body_memory=max_body_memory,
        max_sequences=max_sequences,
        sequence_timeout=sequence_timeout,
        drain_timeout=drain_timeout,
        lazy=lazy,
        weight_limit=None if weight_limit is None else parse_size("--weight-limit", weight_limit),
    )
    (server if workers == 1 else supervisor).serve(settings, _announce)


def start_log(prefix: str = "") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter(f"%(asctime)s %(levelname)s {prefix}%(message)s"))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("opstage.serving").setLevel(logging.INFO)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def _announce(url: str, count: int) -> None:
    print(f"Serving {count} model{'s' * (count != 1)} at {url}", flush=True)
