"""Where a model's files are read from: a folder, the Hub, or the cache if the Hub is down."""

from functools import cache
from pathlib import Path

from huggingface_hub import HfApi, constants, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError
from transformers.utils.hub import resolve_revision

_PATIENCE_SECONDS = 3


def source_of(name: str, revision: str | None = None) -> str:
    """Return what to pass to `from_pretrained`, so that a cached model loads without a long wait.

    Given a model's name, transformers retries an unreachable Hub for a minute, and waits for a
    silent one without end. Given a folder, it does not ask the Hub at all.
    """
    if Path(name).is_dir():
        return name
    snapshot = _cached_snapshot(name, revision)
    if snapshot and not _hub_answers(constants.ENDPOINT, name):
        return str(snapshot)
    return name


def commit_of(name: str, revision: str | None) -> str | None:
    """Return the commit that a Hub model's revision stands for, or None if that is unknown."""
    if source_of(name, revision) == name:
        commit: str | None = getattr(resolve_revision(name, revision), "resolved", None)
        if commit:
            return commit
    snapshot = _cached_snapshot(name, revision)
    return snapshot.name if snapshot else None


def _cached_snapshot(name: str, revision: str | None) -> Path | None:
    """Return the cache's folder for this revision of the model, which is named for its commit."""
    config_file = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(config_file).parent if isinstance(config_file, str) else None


@cache
def _hub_answers(endpoint: str, name: str) -> bool:
    """Ask once for each model, so that all its files come from the same place."""
    try:
        HfApi(endpoint).model_info(name, timeout=_PATIENCE_SECONDS)
    except HfHubHTTPError as error:
        status: int = error.response.status_code
        return status < 500 and status != 429
    except Exception:  # offline mode, or an error of whichever HTTP library the client uses
        return False
    return True
