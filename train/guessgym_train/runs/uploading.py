"""`--push_to_hub`: the kept adapter and its tokenizer go to the Hugging Face Hub, and no more."""

from pathlib import Path

from huggingface_hub import HfApi, get_token

from guessgym.errors import InputError

# A run folder also has held-out rows, replies and logs, so only these are named.
_MODEL_FILES = [
    "adapter_config.json",
    "adapter_model.safetensors",
    "chat_template.jinja",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
]


def require_login() -> None:
    """Refuse before any training if the upload is sure to fail."""
    if not get_token():
        raise InputError("--push_to_hub needs a login. Set HF_TOKEN, or run `hf auth login`.")


def upload_adapter(folder: Path, repository: str | None, private: bool | None) -> str:
    """Upload a finished run's model, and return its address. By default it is private."""
    hub = HfApi()
    is_public = private is False
    try:
        name = repository or folder.resolve().name
        address = hub.create_repo(name, private=not is_public, exist_ok=True)
        if not is_public and not hub.model_info(address.repo_id).private:
            raise InputError(
                f"{address.repo_id} exists and is public, so nothing was uploaded. To publish "
                "there, resume the run with --push_to_hub --hub_private_repo false."
            )
        hub.upload_folder(repo_id=address.repo_id, folder_path=folder, allow_patterns=_MODEL_FILES)
    except InputError:
        raise
    except Exception as error:  # The hub's client has many kinds of its own.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"The run is whole in {folder}, but its upload failed: {cause}") from None
    return str(address)
