"""The night-time lights task."""

from finalyser_nighttime_lights.task import NighttimeLights
from guessgym.verifiers import exports

load_environment, __getattr__ = exports(__name__)

__all__ = ["Env", "Harness", "NighttimeLights", "Taskset", "load_environment"]
