"""The spam detection task."""

from guessgym.verifiers import exports
from spam_detection_rl_environment.task import SpamDetection

load_environment, __getattr__ = exports(__name__)

__all__ = ["Env", "Harness", "SpamDetection", "Taskset", "load_environment"]
