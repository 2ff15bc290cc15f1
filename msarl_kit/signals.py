"""Ctrl-C, and the SIGTERM with which Slurm, Kubernetes and spot machines stop a job."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn


class Signals:
    """Either signal raises an exception, but inside `held` the first one waits until the end."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self.is_held = False  # stays True if the block did not finish

    @contextmanager
    def caught(self) -> Iterator[None]:
        usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        # A program that has set a handler of its own keeps it.
        ours = [number for number in usual if signal.getsignal(number) is usual[number]]
        if threading.current_thread() is not threading.main_thread():
            ours = []
        for number in ours:
            signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number in ours:
                signal.signal(number, usual[number])  # type: ignore[arg-type]

    @contextmanager
    def held(self) -> Iterator[None]:
        self.is_held = True
        yield
        self.is_held = False
        if self.received:
            self._stop()

    def _handle(self, number: int, frame: object) -> None:
        self.received.append(number)
        if not self.is_held or len(self.received) > 1:
            self._stop()

    def _stop(self) -> NoReturn:
        if self.received[-1] == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)
