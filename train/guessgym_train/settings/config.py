"""`TrainConfig`: every setting with its default. It is TRL's `GRPOConfig`, with additions."""

import os
from collections.abc import Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, NamedTuple, Self

from trl import GRPOConfig

from guessgym.errors import InputError, unknown
from guessgym.game import HISTORIES, MAX_TURNS
from guessgym.registry import parse_task_arguments

# These go to `open_job`, beside `dataset`.
JOB_SETTINGS = (
    "eval_dataset",
    "prompt_column",
    "encoding",
    "reward",
    "judge_model",
    "judge_base_url",
    "tools",
    "tool_timeout",
    "system_prompt",
    "schema",
    "grammar",
)

_ALLOWED_VALUES = {
    "scale_rewards": ("success", "none", "group", "batch"),
    "tool_prompt": (None, "short", "full"),
    "quantize": ("auto", "int8", "none"),
    "history": (None, *HISTORIES),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "loss_type": ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
}

# These cannot be in a field's metadata, which transformers' parser passes to argparse.
_DEFAULT_WITHOUT_LABELS: dict[Field[Any], object] = {}
_LEAST_VALUE: dict[Field[Any], float] = {}


def _setting(
    default: object,
    help: str,
    without_labels: object = None,
    least: float | None = None,
    aliases: Sequence[str] = (),
) -> Any:
    """Declare a setting. `without_labels` is its default for an env that has none."""
    setting: Any = field(default=default, metadata={"help": help, "aliases": list(aliases)})
    if without_labels is not None:
        _DEFAULT_WITHOUT_LABELS[setting] = without_labels
    if least is not None:
        _LEAST_VALUE[setting] = least
    return setting


class ConfigFile(NamedTuple):
    """The file that `--config` named."""

    name: str
    is_preset: bool  # It is one that we ship, so its values are defaults and not the user's own.
    settings: frozenset[str]  # Those that it gave, and that no flag overrode.


@dataclass
class TrainConfig(GRPOConfig):
    """What a user asks of a run. docs/training.md explains the settings.

    It only checks each value and remembers which were given. Those that were not may still be
    changed to suit the environment, once `train` has opened it.
    """

    env_id: str = _setting("CzechBeer-v0", "An id, or file.py:Name.", aliases=["--env"])
    env_args: str | None = _setting(None, "The task's arguments, as JSON.")
    eval_env_args: str | None = _setting(None, "Arguments that differ in evaluation, as JSON.")
    dataset: str | None = _setting(None, "A table of prompts or a hub id, in place of --env.")
    eval_dataset: str | None = _setting(None, "By default a fifth of --dataset is held out.")
    prompt_column: str | None = _setting(None, "By default prompt, or question.")
    reward: str | None = _setting(None, "exact, json, calls, sql:FILE, judge:FILE or file.py:name.")
    judge_model: str | None = _setting(None, "The model that --reward judge:FILE asks.")
    judge_base_url: str | None = _setting(None, "That model's server.")
    tools: str | None = _setting(None, "file.py:name,..., a class, tools.json or mcp:COMMAND.")
    encoding: str | None = _setting(None, "Of a job's text files and of demos, such as cp1250.")
    tool_timeout: float | None = _setting(None, "Seconds for one call; by default 60.", least=0)
    tool_prompt: str | None = _setting(None, "short: a line for each tool; full: its schema.")
    system_prompt: str | None = _setting(None, "A text or a file, for rows that have none.")
    schema: str | None = _setting(None, "A JSON Schema, or file.py:PydanticModel, for replies.")
    grammar: str | None = _setting(None, "A .lark file that replies follow.")
    constrain: bool = _setting(True, "Hold calls and replies to their schemas while decoding.")
    demos: str | None = _setting(None, "Worked examples: chats, a table or a saved evaluation.")
    max_turns: int = _setting(MAX_TURNS, "Turns after which an episode is ended.", least=1)
    history: str | None = _setting(None, "all, or last: only the latest observation is shown.")
    seeds: str | None = _setting(None, "Run once for each, as in 1,2,3, and report the spread.")
    max_eval_examples: int = _setting(
        300, "Cap on each evaluation; -1 for all.", without_labels=200
    )
    eval_steps: float = _setting(0.25, "Steps or share of the run between evaluations.", least=0)
    validation_size: int = _setting(0, "Train rows held back and scored beside eval.", least=0)
    calibration_size: int = _setting(0, "Train rows held back to calibrate confidence.", least=0)
    embedding_baseline: bool = _setting(False, "Also score all-MiniLM-L6-v2, which is a download.")
    fit_to_data: bool = _setting(False, "Choose prompt, batch and supervised steps for the data.")
    keep_best: bool = _setting(False, "Keep the adapter that is best on validation, in best/.")

    model_name_or_path: str = _setting("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub id or folder.")
    model_revision: str | None = _setting(None, "Branch, tag or commit of the model.")
    dtype: str = _setting("auto", "Of the frozen weights; auto is bfloat16 where it is native.")
    quantize: str = _setting("auto", "int8 computes with 8-bit frozen weights; none is exact.")
    attn_implementation: str | None = _setting(None, "For passes that are not on the tree.")
    init_adapter: str | None = _setting(None, "Start from an earlier run's adapter.")
    lora_r: int = _setting(32, "LoRA rank.", without_labels=16, least=1)
    lora_alpha: int = _setting(32, "LoRA alpha.")
    lora_target_modules: list[str] | None = _setting(None, "By default all linear layers.")
    lora_layers: int = _setting(
        10, "Top layers that are adapted; 0 for all.", without_labels=0, least=0
    )

    format_warmup_steps: int = _setting(
        20, "Steps that teach the format.", without_labels=12, least=0
    )
    demo_steps: int | None = _setting(None, "By default they follow from the demos.", least=0)
    demo_learning_rate: float | None = _setting(None, "By default it follows from them.", least=0)
    supervised_steps: int = _setting(0, "Steps on true labels before GRPO.", least=0)
    max_steps: int = _setting(240, "GRPO steps; -1 to go by num_train_epochs.", without_labels=150)
    prompts_per_step: int = _setting(20, "Unless a batch size is given.", without_labels=8, least=1)
    num_generations: int = _setting(16, "Replies for each prompt.", without_labels=8, least=2)
    per_device_train_batch_size: int | None = _setting(None, "Replies at once.", least=1)
    gradient_accumulation_steps: int = _setting(1, "Micro-batches in a step.", least=1)
    max_completion_length: int | None = _setting(None, "Tokens of one reply.", least=1)
    balance_batches: bool = _setting(
        True, "Take prompts from each label in turn.", without_labels=False
    )
    word_dropout: float = _setting(0.0, "Share of a train text's words to leave out.", least=0)
    word_dropout_ramp: float = _setting(0.0, "Share of a stage in which it rises from 0.", least=0)
    distractors: float = _setting(
        0.0, "Share of train texts that get a sentence of another.", least=0
    )
    objective: str | None = _setting(None, "advantage, likelihood, rehearsal or credit.")
    annealing: float = _setting(0.0, "Share of the run in which likelihoods sharpen.", least=0)
    sample_candidates: bool = _setting(
        True, "Sample only the task's candidates.", without_labels=False
    )
    explore_failed_groups: bool = _setting(True, "Try unsampled candidates.", without_labels=False)
    negative_advantages: bool = _setting(
        False, "Push down replies below the mean.", without_labels=True
    )
    scale_rewards: str = _setting(
        "success", "success, none, group or batch.", without_labels="group"
    )
    use_muon: bool = _setting(True, "Optimise with Muon; false uses --optim.")
    learning_rate: float = _setting(5e-3, "At its peak.", without_labels=7e-4)
    warmup_steps: float = _setting(8, "GRPO steps over which the learning rate rises.")

    share_prefixes: bool = _setting(True, "False uses TRL's sampling and log-probabilities.")
    skip_zero_advantage: bool = _setting(True, "Leave replies with no gradient out of the update.")
    tree_token_budget: int = _setting(
        2048, "Tokens computed at once.", without_labels=1536, least=1
    )
    prefix_cache_mb: int = _setting(2800, "Memory for the layers below the adapter; 0 for none.")
    use_cpu: bool | None = _setting(None, "By default a GPU is used, but not a Mac's.")
    num_threads: int | None = _setting(
        None, "Of each process; by default its share of the cores.", least=1
    )

    trust: bool = _setting(False, "Let a run that someone else made import the code that it names.")
    hub_token: str | None = _setting(None, "Better set HF_TOKEN. It is never saved.")
    # In this order, as TrlParser needs it.
    report_to: None | str | list[str] = _setting("wandb", "Where to log, or none.")  # noqa: RUF036
    project: str = _setting("guessgym", "W&B project, unless WANDB_PROJECT is set.")
    log_rows: bool = _setting(False, "Let W&B have held-out texts and replies.")
    wandb_log_adapter: bool = _setting(False, "Also log the adapter as a W&B artifact.")
    logging_steps: float = _setting(1, "Steps between points of the training curves.")
    save_steps: float = _setting(50, "Steps between checkpoints.")
    save_total_limit: int | None = _setting(2, "Checkpoints kept; at least 2.")
    activation_checkpointing: bool | None = _setting(None, "Trade time for memory; off by default.")
    disable_dropout: bool = _setting(True, "Dropout would differ between shared and own prefixes.")

    def __new__(cls, *values: object, **named: object) -> Self:
        config = super().__new__(cls)
        names = [setting.name for setting in fields(cls)]
        config._arguments = {**dict(zip(names, values, strict=False)), **named}
        return config

    def __post_init__(self) -> None:
        self._check_values()
        self.file: ConfigFile | None = None
        self._first_values = {setting.name: getattr(self, setting.name) for setting in fields(self)}

    @property
    def given(self) -> dict[str, Any]:
        """Return the settings that the user chose, by argument or by later assignment."""
        given = dict(self._arguments)
        for name, first_value in self._first_values.items():
            if getattr(self, name) is not first_value:
                given[name] = getattr(self, name)
        return {
            name: os.fspath(value) if isinstance(value, os.PathLike) else value
            for name, value in given.items()
        }

    def changed(self, **settings: object) -> "TrainConfig":
        """Return a copy in which these settings are given too."""
        config = TrainConfig(**{**self.given, **settings})
        if self.file:
            config.file = self.file._replace(settings=self.file.settings - settings.keys())
        return config

    def _check_values(self) -> None:
        """Refuse a value that is wrong whatever the other settings are."""
        for setting, least in _LEAST_VALUE.items():
            value = getattr(self, setting.name)
            is_enough = isinstance(value, int | float) and value >= least
            if value is not None and not is_enough:
                raise InputError(
                    f"--{setting.name} must be a number of at least {least}, not {value!r}."
                )
        for name, allowed in _ALLOWED_VALUES.items():
            value = getattr(self, name)
            if value not in allowed:
                raise unknown(f"--{name}", str(value), filter(None, allowed))
        for name in ("env_args", "eval_env_args", "chat_template_kwargs"):
            parse_task_arguments(getattr(self, name), f"--{name}")
        if self.word_dropout >= 1:
            raise InputError("--word_dropout must be below 1.")
        if self.temperature <= 0:
            raise InputError("--temperature must be above 0, or a group's replies cannot differ.")


# The settings that are ours, or that have a default of ours.
OWN_SETTINGS = tuple(TrainConfig.__annotations__)

DEFAULTS = {
    setting.name: setting.default
    for setting in fields(TrainConfig)
    if setting.init and setting.default is not MISSING
}
DEFAULTS_WITHOUT_LABELS = {
    setting.name: default for setting, default in _DEFAULT_WITHOUT_LABELS.items()
}
