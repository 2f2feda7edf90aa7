"""Reading the rows of a data set on the Hugging Face hub."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from guessgym.data.tables.parquet import class_names
from guessgym.data.tables.rows import Row
from guessgym.errors import InputError, first_few

_PROBE_SECONDS = 5
_MOST_CONFIGS_LISTED = 30
_LONGEST_CAUSE = 200
# A dot in the name must lead to a version, as in owner/set-v1.5, so data/rows.csv is no id.
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w-]+(\.\d[\w-]*)?")
_WITH_CONFIG = re.compile(r"(?P<repository>.{2,}):(?P<config>[^:/\\]+)")


class HubId(NamedTuple):
    """A data set's repository, and one of its configs. The default config is None."""

    repository: str
    config: str | None

    @classmethod
    def parse(cls, name: str) -> "HubId":
        """Read `owner/name` or `owner/name:config`."""
        parts = _WITH_CONFIG.fullmatch(name)
        if not parts:
            return cls(name, None)
        return cls(parts["repository"], parts["config"])


def is_hub_id(name: str) -> bool:
    """Tell whether `name` is `owner/name` or `owner/name:config`, and not an existing path."""
    repository = HubId.parse(name).repository
    return bool(_REPOSITORY.fullmatch(repository)) and not Path(name).exists()


def hub_rows(name: str, split: str, local_argument: str) -> list[Row]:
    """Load one split from the hub or from its cache.

    If neither has it, fail quickly, and advise passing a downloaded copy as `local_argument`.
    """
    import datasets

    hub_id = HubId.parse(name)
    probe_error = _probe(hub_id.repository)
    with _cache_only(probe_error is not None):
        try:
            records = datasets.load_dataset(hub_id.repository, hub_id.config, split=split)
        except ValueError as error:  # the data set was found, but not this config or split
            _check_config(hub_id)
            raise _not_loaded(name, error, local_argument) from None
        except Exception as error:  # the hub client's errors have no common base
            raise _not_loaded(name, probe_error or error, local_argument) from None

    source = f"{name} ({split})"
    classes = class_names(records.features.to_dict())
    return [
        Row.of(source, number, record, "row", classes) for number, record in enumerate(records, 1)
    ]


def _probe(repository: str) -> Exception | None:
    """Return why the hub does not serve the data set, if so. `datasets` would retry for minutes."""
    from huggingface_hub import HfApi

    if Path(repository).is_dir():
        return None
    try:
        HfApi().dataset_info(repository, timeout=_PROBE_SECONDS)
    except Exception as error:
        return error
    return None


@contextmanager
def _cache_only(wanted: bool) -> Iterator[None]:
    """Keep `datasets` off the network for a while, if that is `wanted`."""
    import datasets

    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = was_offline or wanted
    try:
        yield
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline


def _check_config(hub_id: HubId) -> None:
    """Refuse a missing or unknown config, and list those that the data set has."""
    import datasets

    repository, config = hub_id
    try:
        configs = datasets.get_dataset_config_names(repository)
        default = datasets.get_dataset_default_config_name(repository)
    except Exception:  # the caller reports the first error instead
        return
    if (config or default) in configs:
        return
    problem = f"has no config {config!r}" if config else "has several configs"
    raise InputError(
        f"{repository} {problem}. Name one, as in {repository}:{configs[0]}. "
        f"Its configs: {first_few(configs, _MOST_CONFIGS_LISTED)}."
    )


def _not_loaded(name: str, cause: Exception, local_argument: str) -> InputError:
    first_line = str(cause).strip().partition("\n")[0]
    summary = f"{type(cause).__name__}: {first_line[:_LONGEST_CAUSE]}"
    return InputError(
        f"Could not load {name!r} from the Hugging Face hub ({summary}). "
        f"Download it and pass {local_argument}."
    )
