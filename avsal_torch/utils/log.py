"""The package's logger, temporary suppression of logging, and escaping of text for a terminal."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Overlapping blocks in two threads would each restore the other's temporary logging state.
_GLOBAL_LOGGING_LOCK = threading.RLock()


def escape_unprintable(text: object) -> str:
    """Escape control characters, so that a file name cannot inject terminal escape sequences.

    Args:
        text: Converted with `str`.

    Returns:
        The text, with Python escapes for unprintable characters other than newline, tab and no-break space.
    """
    return "".join(c if c.isprintable() or c in "\n\t\u00a0" else ascii(c)[1:-1] for c in str(text))


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_unprintable(record.getMessage()), ()
    return True


log = logging.getLogger("avsal_torch")
log.addFilter(_escape_record)


@contextmanager
def suppress_logging() -> Iterator[None]:
    """Discard all records of the package's logger within the block."""

    def reject_record(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(reject_record)
    try:
        yield
    finally:
        log.removeFilter(reject_record)


@contextmanager
def disable_logged_warnings() -> Iterator[None]:
    """Discard every logger's records up to WARNING within the block, then restore the application's configuration.

    This is for calls into other libraries. It affects the whole process while the block runs, and blocks in
    different threads run one at a time.
    """
    with _GLOBAL_LOGGING_LOCK:
        root = logging.getLogger()
        previous_level = root.manager.disable
        # Module-level calls such as `logging.warning`, which ONNX Runtime makes, install a permanent handler if
        # the root logger has none. `lastResort` prevents that, and still prints errors.
        temporary_handler = None if root.handlers else logging.lastResort or logging.NullHandler()
        try:
            if temporary_handler:
                root.addHandler(temporary_handler)
            logging.disable(max(previous_level, logging.WARNING))
            yield
        finally:
            logging.disable(previous_level)
            if temporary_handler:
                root.removeHandler(temporary_handler)
