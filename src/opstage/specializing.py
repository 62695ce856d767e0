"""Compile an op library again for the call shapes that a model has met."""

import os
from collections.abc import Sequence
from pathlib import Path

from opstage.actors.base.actor import log
from opstage.actors.base.supervisor import Supervisor
from opstage.loader.files import StrPath
from opstage.loader.libraries.recipe import Library
from opstage.loader.static.kernels import MAX_KERNELS
from opstage.loader.static.profile import read_profile
from opstage.loader.static.specialize import TOP, make_kernels
from opstage.options import whole_number


async def specialize(
    library: Library | StrPath | Sequence[StrPath],
    *,
    profile: StrPath,
    output: StrPath,
    top: int = TOP,
    allow_statics: bool = False,
) -> list[Path]:
    """Write static kernels for the `top` most frequent call shapes, and return their paths.

    A library with static variables is refused without `allow_statics`, since each kernel has its
    own copy of them. Cancelling only ends the wait.
    """
    recipe = library if isinstance(library, Library) else Library(library)
    recorded, folder = os.fspath(profile), Path(output)
    if (count := whole_number("top", top)) > MAX_KERNELS:
        raise ValueError(f"top must be at most {MAX_KERNELS}, got {count}")
    async with Supervisor() as supervisor:
        outcome = await supervisor.offload(
            lambda: make_kernels(recipe, read_profile(recorded), folder, count, allow_statics)
        )
    for warning in outcome.warnings:
        log.warning("%s", warning)
    return [path for _, path in outcome.kernels]
