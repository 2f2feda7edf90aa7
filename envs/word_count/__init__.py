"""The word count task."""

from guessgym.verifiers import exports
from word_count.task import WordCount

load_environment, __getattr__ = exports(__name__)

__all__ = ["Env", "Harness", "Taskset", "WordCount", "load_environment"]
