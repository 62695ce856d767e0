"""A worker's log records, its ops' too, go to the loggers of the same names in its host."""

import logging
from collections.abc import Callable

import msgspec

from opstage.text import readable

_FIELDS = (
    "levelname pathname filename module lineno funcName created msecs process thread threadName"
).split()


class Record(msgspec.Struct, frozen=True):
    name: str
    level: int
    text: str
    """With its traceback, if it has one."""
    fields: dict[str, str | int | float | None]

    def log(self) -> None:
        if (logger := logging.getLogger(self.name)).isEnabledFor(self.level):
            ours = {"name": self.name, "levelno": self.level, "msg": self.text}
            logger.handle(logging.makeLogRecord(self.fields | ours))


def levels() -> dict[str, int]:
    """Those that this process has set, so that a worker sends little that would be dropped."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    return {
        logger.name: logger.level
        for logger in loggers
        if isinstance(logger, logging.Logger) and (logger.level or logger is logging.root)
    }


def forward(levels: dict[str, int], title: str, send: Callable[[Record], None]) -> None:
    """From now on, give this process's records to `send`, with `title` as their `processName`."""

    class Handler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            try:
                fields = {name: getattr(record, name) for name in _FIELDS} | {"processName": title}
                fields = {k: readable(v) if isinstance(v, str) else v for k, v in fields.items()}
                send(Record(record.name, record.levelno, readable(self.format(record)), fields))
            except Exception:
                self.handleError(record)

    # opstage says little, so the host may raise or lower its level at any time.
    for name, level in (levels | {"opstage": logging.DEBUG}).items():
        logging.getLogger(name).setLevel(level)
    logging.root.addHandler(Handler())
