"""Any labelled text file as a task."""

from guessgym.verifiers import exports
from guessgym_classify.task import Classify

load_environment, __getattr__ = exports(__name__)

__all__ = ["Classify", "Env", "Harness", "Taskset", "load_environment"]
