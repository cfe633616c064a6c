import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from avsal_torch.utils.log import disable_logged_warnings

ROOT = logging.getLogger()


@pytest.fixture(autouse=True)
def restore_disabled_level():
    previous_level = ROOT.manager.disable
    yield
    logging.disable(previous_level)


@pytest.mark.parametrize("should_raise", [False, True])
@pytest.mark.parametrize("handlers", [[], [logging.NullHandler()]])
@pytest.mark.parametrize("level", [logging.NOTSET, logging.INFO, logging.CRITICAL])
def test_disable_logged_warnings_restores_level_and_root_handlers(level, handlers, should_raise, monkeypatch):
    logging.disable(level)
    with monkeypatch.context() as patch:  # pytest installs root handlers of its own after the fixtures have run.
        patch.setattr(ROOT, "handlers", list(handlers))
        with pytest.raises(KeyError) if should_raise else nullcontext(), disable_logged_warnings():
            assert ROOT.manager.disable == max(level, logging.WARNING)
            logging.warning("A module-level call configures a root logger that has no handler.")
            if should_raise:
                raise KeyError
        assert (ROOT.manager.disable, ROOT.handlers) == (level, handlers)


def test_disable_logged_warnings_drops_warnings_and_prints_errors(monkeypatch, capsys):
    with monkeypatch.context() as patch:
        patch.setattr(ROOT, "handlers", [])
        with disable_logged_warnings():
            logging.warning("dropped")
            logging.error("printed")
    assert capsys.readouterr().err == "printed\n"


def test_disable_logged_warnings_restores_level_after_concurrent_use():
    first_entered, second_entered, first_exited = (threading.Event() for _ in range(3))

    def enter_first():
        with disable_logged_warnings():
            first_entered.set()
            second_entered.wait(timeout=0.1)  # This times out if the blocks exclude each other.
        first_exited.set()

    logging.disable(logging.DEBUG)
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(enter_first)
        assert first_entered.wait(timeout=10)
        with disable_logged_warnings():
            second_entered.set()
            assert first_exited.wait(timeout=10)
        future.result()
    assert ROOT.manager.disable == logging.DEBUG
