"""Ctrl-C and SIGTERM: a checkpoint if a step is under way, and one line on how to go on."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from accelerate.utils import gather_object
from transformers import TrainerCallback, TrainerControl

from guessgym.errors import raised_by_env

# A launcher passes on a signal that its children have already got. That echo is no second signal.
_ECHO_SECONDS = 2


class Interruptions(TrainerCallback):
    """While a trainer runs, the first signal lets the step end. Any other signal stops at once."""

    def __init__(self) -> None:
        self.resume_with = ""  # What follows --resume_from_checkpoint, once there is a run.
        self._first_signal_time: float | None = None
        self._is_training = False
        self._is_stopping = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the signals, and add to an interruption or an env's error how to resume."""
        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    earlier_handler = signal.signal(number, self._handle)
                    stack.callback(signal.signal, number, earlier_handler)
            try:
                yield
            except KeyboardInterrupt as stop:
                said = ["Stopped.", *getattr(stop, "__notes__", ())]
                if self.resume_with:
                    said.append(self._advice())
                raise KeyboardInterrupt(" ".join(said)) from None
            except Exception as error:
                if self.resume_with and raised_by_env(error):
                    error.add_note(self._advice())
                raise

    def _advice(self) -> str:
        return f"Continue with --resume_from_checkpoint {self.resume_with}"

    def _handle(self, number: int, frame: object) -> None:
        now = time.monotonic()
        if self._first_signal_time is None:
            self._first_signal_time = now
            if not self._is_training:
                raise KeyboardInterrupt
        elif now - self._first_signal_time > _ECHO_SECONDS:
            raise KeyboardInterrupt

    def on_train_begin(self, *args: object, **kwargs: object) -> None:
        self._is_training = True

    def on_step_end(
        self, args: object, state: object, control: TrainerControl, **_: object
    ) -> None:
        was_signalled = self._first_signal_time is not None
        if any(gather_object([was_signalled])):  # All processes must stop at the same step.
            self._is_stopping = True
            control.should_save = True
            control.should_training_stop = True

    def on_train_end(self, *args: object, **kwargs: object) -> None:
        self._is_training = False
        if self._is_stopping or self._first_signal_time is not None:
            raise KeyboardInterrupt
