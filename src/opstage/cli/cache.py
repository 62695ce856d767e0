"""`opstage cache`"""

import os
from enum import StrEnum
from typing import Annotated

import typer
from rich.filesize import decimal

from opstage.cli.console import printable
from opstage.loader.store import upkeep
from opstage.loader.store.cache import Cache, parse_size


class Action(StrEnum):
    show = "show"
    prune = "prune"
    clear = "clear"


def command(
    action: Annotated[Action, typer.Argument(metavar="[show|prune|clear]")] = Action.show,
    limit: Annotated[
        str | None,
        typer.Option("--limit", metavar="SIZE", help="Prune to this size, such as 500MB."),
    ] = None,
) -> None:
    """Show, prune or clear the cache of models and built ops.

    `prune` removes what is damaged or left by other releases, and then the least recently used,
    until the cache is within its limit. `clear` removes everything. Both are safe while models
    run. $OPSTAGE_CACHE moves the cache or turns it off, and $OPSTAGE_CACHE_LIMIT sets its limit.

    \b
    Example:
      opstage cache prune --limit 2GB
    """
    if limit is not None and action != Action.prune:
        raise typer.BadParameter("it goes with prune", param_hint="--limit")
    cache = Cache.from_environment()
    try:
        size = cache.limit if limit is None else parse_size("it", limit)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--limit") from None
    if cache.root is None:
        return print("The cache is turned off.")
    usage = upkeep.measure(cache.root)
    if action != Action.show:
        if (folder := cache.root / upkeep.FORMAT).exists() and not os.access(folder, os.W_OK):
            raise PermissionError(f"{folder} is read-only or another user's, so nothing is removed")
        if action == Action.clear:
            upkeep.remove(folder)
        elif folder.exists():
            upkeep.prune(cache.part(""), size)
        for path in list(upkeep.other_formats(cache.root)):
            upkeep.remove(path)
        before, usage = usage, upkeep.measure(cache.root)
        print(f"Removed {decimal(max(0, before.total - usage.total))}.")
    print(f"Folder     {printable(str(cache.root))}")
    print(f"Models     {usage.models:,} in {decimal(usage.model_bytes)}")
    print(f"Built ops  {usage.builds:,} in {decimal(usage.build_bytes)}")
    if usage.other_bytes:
        print(f"Unused     {decimal(usage.other_bytes)} from other releases, which prune removes")
    print(f"Total      {decimal(usage.total)}, of at most {decimal(cache.limit)}")
