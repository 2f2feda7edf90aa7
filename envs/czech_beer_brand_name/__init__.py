"""The Czech beer task."""

from czech_beer_brand_name.task import CzechBeer
from guessgym.verifiers import exports

load_environment, __getattr__ = exports(__name__)

__all__ = ["CzechBeer", "Env", "Harness", "Taskset", "load_environment"]
