"""The `avsal` command. Parsing imports no torch, so help and usage errors are immediate."""

import gc
import logging
import os
import signal
import sys
import threading
from collections.abc import Sequence
from pathlib import Path

from tqdm import tqdm

from avsal_torch.cli.parser import parse_arguments
from avsal_torch.errors import InputError
from avsal_torch.utils.log import log

_GC_THRESHOLD = 50_000
_INTERRUPTED_STATUS = 130


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text, stream = record.getMessage(), sys.stdout
        if record.levelno >= logging.WARNING:
            label = "error" if record.levelno >= logging.ERROR else "note"
            text, stream = f"avsal: {label}: {' '.join(text.splitlines())}", sys.stderr
        encoding = stream.encoding or "utf-8"  # Redirected output on Windows has a code page, such as cp1252.
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding), stream)


def run_program() -> int:
    """Run `main` as a process of its own, with process-wide settings that a library must not make."""
    # Importing torch creates a million long-lived objects. Scanning them for garbage, then and at exit, takes a second.
    gc.set_threshold(_GC_THRESHOLD)
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")  # torch then asks for huge pages, and takes fewer faults
    os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")  # Operators that MPS lacks then run on the CPU.
    status = main()
    if (
        status == _INTERRUPTED_STATUS and threading.active_count() > 1
    ):  # Clean-up would wait for threads, or abort in them.
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C during torch's clean-up would print a traceback.
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and return its status: 0, 1 if some input failed, or 2 for an invalid command.

    Args:
        argv: The arguments after `avsal`; by default, those of the process.

    Example:
        >>> main(["predict", "clip.mp4", "-o", "out", "--model", "sr", "--save", "maps", "--device", "cpu"])
        Running on cpu
        clip.mp4 -> out/clip.npz
        0
    """
    handler, previous_settings = _ConsoleHandler(), (log.level, log.propagate)
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        arguments = parse_arguments(argv)
        return 1 if arguments.run(arguments) else 0
    except InputError as error:
        log.error("%s", error)
        return 2
    except OSError as error:
        log.error("%s", f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error)
        return 1
    except KeyboardInterrupt:
        log.error("interrupted; finished files are kept")
        return _INTERRUPTED_STATUS
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_settings[0])
        log.propagate = previous_settings[1]
