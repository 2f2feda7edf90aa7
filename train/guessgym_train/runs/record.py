"""What a run stores about itself, typed and validated. docs/formats.md describes the files."""

from typing import Any

from pydantic import BaseModel, ConfigDict

from guessgym.game import MAX_TURNS, ReplyForm
from guessgym.task import Messages
from guessgym.types import ToolSchema

FORMAT_VERSION = 4


class Stored(BaseModel):
    """The content of a JSON file in a run folder."""

    model_config = ConfigDict(frozen=True, extra="ignore", protected_namespaces=())


class RunSettings(Stored):
    """The settings of a run. Those that are read outside training are typed; all are kept."""

    model_config = ConfigDict(extra="allow")

    env_id: str
    max_turns: int = MAX_TURNS
    history: str | None = None
    max_completion_length: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    constrain: bool
    demos: str | None = None
    encoding: str | None = None
    init_adapter: str | None = None
    validation_size: int = 0
    calibration_size: int = 0


class EarlierRelease(Stored):
    """It marks a run that began under an earlier format. Only `migrations` looks inside."""

    version: int
    stable_split: bool = False


class RunRecord(Stored):
    """`run.json`: what a run was trained on, and how. Secrets in it are masked."""

    id: str  # W&B knows the run by this.
    settings: RunSettings
    sources: dict[str, str]  # Why each setting that is not at its default has its value.
    base_fingerprint: str | None  # A hash of the weights under the adapter.
    earlier_release: EarlierRelease | None = None

    # How to open the game again.
    env_id: str
    task_class: str | None
    task_arguments: dict[str, Any]
    paths: dict[str, str]  # The arguments that name files, as they hold from any folder.
    eval_arguments: dict[str, Any]
    wrapped: bool

    # How to tell whether it has changed.
    data_hash: str
    source_hash: str | None
    files: dict[str, str]  # Each with its hash.

    # How to use and to score the model.
    success_metric: str
    format_metric: str | None
    prompt: Messages | None  # It has a slot for the text.
    system: str | None  # A game's episodes begin with this message.
    candidates: dict[str, str]  # Each label with its reply.
    tools: list[ToolSchema]
    reply_form: ReplyForm | None = None

    @property
    def arguments(self) -> dict[str, Any]:
        """Return the env's arguments as they hold from any folder."""
        return {**self.task_arguments, **self.paths}


class RunRows(Stored):
    """`rows.json`: fingerprints of rows, from which their texts cannot be read back."""

    trained_on: list[str]  # In this round or an earlier one, as rows or as demos.
    held_back: list[str] = []  # For validation and calibration.
    held_out: list[str] = []


class TrainScore(Stored):
    """How a stage's adapter does on rows of train. The best stage is chosen by this."""

    examples: int
    success: float
    reward: float
    is_solved: bool  # Nearly every row succeeds with the highest reward.


class BestOnValidation(Stored):
    """Which evaluation's adapter is in `best/`."""

    step: int
    validation: float


class Progress(Stored):
    """A checkpoint's `progress.json`: what the run had measured by then."""

    seconds: float
    history: list[dict[str, Any]]
    step_seconds: list[float] = []
    best: BestOnValidation | None = None
    train_scores: dict[str, TrainScore] = {}  # By stage.
    stopped_early_from: int | None = None  # The --max_steps that demos made needless.
