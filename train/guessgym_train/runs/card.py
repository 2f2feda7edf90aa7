"""What using a trained model takes beside its weights, read from its run or from its export."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from guessgym.data.images import image_urls
from guessgym.errors import InputError
from guessgym.files import read_versioned, write_json
from guessgym.game import MAX_TURNS, ReplyForm
from guessgym.task import Messages
from guessgym.types import ToolSchema
from guessgym_train.runs import migrations
from guessgym_train.runs.folder import RunFolder

CALIBRATION = "calibration.json"  # It lies in a run folder.
_FILE = "guessgym.json"  # It lies in an export.
_FORMAT_VERSION = 3


@dataclass(frozen=True)
class Card:
    """How a model was prompted and decoded when it was scored."""

    env_id: str = ""
    candidates: dict[str, str] = field(default_factory=dict)  # Each label with its reply.
    prompt: Messages | None = None  # It has a slot for the text.
    template_options: dict[str, Any] | None = None
    calibration: dict[str, Any] | None = None
    text_column: str | None = None
    stop_tokens: list[int] | None = None
    chat_template: str | None = None  # An export's own, before the prompt was built in.
    tools: Sequence[ToolSchema] = ()
    max_completion_length: int | None = None
    max_turns: int = MAX_TURNS
    history: str | None = None
    system: str | None = None  # A game's episodes begin with this message.
    constrain: bool = False
    reply_form: ReplyForm | None = None
    base_fingerprint: str | None = None  # An adapter fits only the weights that have this hash.

    @classmethod
    def of(cls, model: str | Path) -> "Card | None":
        """Return the card of a run, of one of its adapters or of an export, and else None."""
        if Path(model, _FILE).is_file():
            return _read_export(Path(model, _FILE))
        folder = RunFolder.holding(model)
        if folder is None:
            return None

        record = folder.read_run()
        # It was fitted to the run's own adapter, and does not hold for a checkpoint.
        is_calibrated = Path(model, CALIBRATION).exists()
        return cls(
            env_id=Path(record.env_id).name,
            candidates=record.candidates,
            prompt=record.prompt,
            template_options=record.settings.chat_template_kwargs,
            calibration=folder.read(CALIBRATION) if is_calibrated else None,
            text_column=record.task_arguments.get("text_column"),
            tools=record.tools,
            max_completion_length=record.settings.max_completion_length,
            max_turns=record.settings.max_turns,
            history=record.settings.history,
            system=record.system,
            constrain=record.settings.constrain,
            reply_form=record.reply_form,
            base_fingerprint=record.base_fingerprint,
        )

    @property
    def takes_photos(self) -> bool:
        """Return whether the prompt's slot is for a photo."""
        return bool(image_urls(self.prompt or ()))

    def write(self, export: Path) -> None:
        """Write the card into an export's folder."""
        write_json(export / _FILE, {"format_version": _FORMAT_VERSION, **asdict(self)})


def _read_export(file: Path) -> Card:
    stored = migrations.upgraded_card(file, read_versioned(file, _FORMAT_VERSION))
    try:
        return TypeAdapter(Card).validate_python(stored)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"{file}: damaged ({problem['loc'][0]}: {problem['msg']}).") from None
