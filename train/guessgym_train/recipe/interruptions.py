"""Ctrl-C and SIGTERM: a checkpoint if a step is under way, and one line on how to go on."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from accelerate.utils import gather_object
from transformers import TrainerCallback

from guessgym.errors import raised_by_env

_ECHO_SECONDS = 2  # a launcher passes on the signal that its children already got


class Interruptions(TrainerCallback):
    def __init__(self) -> None:
        self.resume_with = ""  # the flags, once there is a run to resume
        self._first_signal: float | None = None
        self._training = self._stopping = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    stack.callback(signal.signal, number, signal.signal(number, self._handle))
            try:
                yield
            except KeyboardInterrupt as stop:
                said = ["Stopped.", *getattr(stop, "__notes__", ()), self._advice()]
                raise KeyboardInterrupt(" ".join(said).strip()) from None
            except Exception as error:
                if self.resume_with and raised_by_env(error):
                    error.add_note(self._advice())
                raise

    def _advice(self) -> str:
        return self.resume_with and f"Continue with --resume_from_checkpoint {self.resume_with}"

    def _handle(self, number: int, frame: Any) -> None:
        first, now = self._first_signal, time.monotonic()
        self._first_signal = first or now
        if now - first > _ECHO_SECONDS if first else not self._training:
            raise KeyboardInterrupt

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._training = True

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if any(gather_object([self._first_signal is not None])):
            control.should_save = control.should_training_stop = self._stopping = True

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._training = False
        if self._stopping or self._first_signal:
            raise KeyboardInterrupt
