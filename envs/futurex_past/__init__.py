"""The FutureX-Past task."""

from futurex_past.task import FutureXPast
from guessgym.verifiers import exports

load_environment, __getattr__ = exports(__name__)

__all__ = ["Env", "FutureXPast", "Harness", "Taskset", "load_environment"]
