"""What using a trained model takes beside its weights, read from its run or from its export."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

from guessgym.data.images import image_urls
from guessgym.files import read_versioned, write_json
from guessgym.game import MAX_TURNS
from guessgym.task import Messages
from guessgym_train.runs.folder import RunFolder

CALIBRATION = "calibration.json"  # in a run folder
_FILE, _FORMAT_VERSION = "guessgym.json", 2  # in an export


@dataclass(frozen=True)
class Card:
    env_id: str
    candidates: dict[str, str]  # each label's reply
    prompt: Messages | None  # with a slot for the text
    template_options: dict[str, Any] | None
    calibration: dict[str, Any] | None
    text_column: str | None = None
    stop_tokens: list[int] | None = None
    chat_template: str | None = None  # an export's, before the prompt was built in
    tools: Sequence[dict[str, Any]] = ()  # their schemas
    max_completion_length: int | None = None
    max_turns: int = MAX_TURNS
    history: str | None = None
    system: str | None = None  # the message with which a game's episodes begin

    @classmethod
    def of(cls, model: str | Path) -> "Card | None":
        if (file := Path(model, _FILE)).is_file():
            stored = read_versioned(file, _FORMAT_VERSION)
            return cls(**{f.name: stored[f.name] for f in fields(cls) if f.name in stored})
        if not (folder := RunFolder.holding(model)):
            return None
        run, name = folder.read_run(), Path(model, CALIBRATION)
        return cls(
            Path(run["env_id"]).name,
            run["candidates"],
            run["prompt"],
            run["settings"].get("chat_template_kwargs"),
            # It was fitted to the last adapter, and does not hold for a checkpoint.
            folder.read(CALIBRATION) if name.exists() else None,
            run["task_arguments"].get("text_column"),
            tools=run.get("tools", ()),
            max_completion_length=run["settings"].get("max_completion_length"),
            max_turns=run["settings"].get("max_turns", MAX_TURNS),
            history=run["settings"].get("history"),
            system=run.get("system"),
        )

    @property
    def takes_photos(self) -> bool:
        return bool(image_urls(self.prompt or ()))

    def write(self, export: Path) -> None:
        write_json(export / _FILE, {"format_version": _FORMAT_VERSION, **asdict(self)})
