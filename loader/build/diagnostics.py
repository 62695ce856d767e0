"""Show what a compiler says of a build that succeeds."""

import logging
import sys

_log = logging.getLogger("opstage.build")


def show_warnings(source: object, words: str) -> None:
    """Log them. A program that has not set logging up would drop them, so it gets them printed."""
    if not words or not _log.isEnabledFor(logging.WARNING):
        return
    message = f"building {source} gave warnings:\n{words}"
    _log.warning("%s", message)
    loggers = _log, logging.getLogger("opstage"), logging.root
    if all(type(h) is logging.NullHandler for logger in loggers for h in logger.handlers):
        print(f"opstage: {message}", file=sys.stderr)
