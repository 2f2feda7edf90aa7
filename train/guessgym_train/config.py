"""Training settings: TRL's `GRPOConfig` with this project's defaults and additions."""

import copy
import os
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Self

import torch
from transformers.utils import is_liger_kernel_available
from trl import GRPOConfig

from guessgym.errors import InputError, unknown
from guessgym.game import HISTORIES, MAX_TURNS
from guessgym.jobs.game import JOB
from guessgym.registry import find_task, parse_task_arguments, task_class
from guessgym_train.models.hardware import accelerator, best_dtype, checked_device

_ONE_OF = {
    "scale_rewards": ("success", "none", "group", "batch"),
    "history": (None, *HISTORIES),
    "dtype": ("auto", "float32", "bfloat16", "float16"),
    "loss_type": ("grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"),
    "importance_sampling_level": ("token", "sequence"),
    "multi_objective_aggregation": ("sum_then_normalize", "normalize_then_sum"),
}
JOB_SETTINGS = ("eval_dataset", "reward", "tools", "prompt_column")  # beside `dataset`
_WITHOUT_LABELS: dict[Field[Any], Any] = {}
_LEAST: dict[Field[Any], float | None] = {}


def _setting(
    default: Any, text: str, plain: Any = None, least: int | None = None, **more: Any
) -> Any:
    """`plain` is the default without labels, if that differs."""
    setting = field(default=default, metadata={"help": text, **more})
    _WITHOUT_LABELS[setting], _LEAST[setting] = default if plain is None else plain, least
    return setting


# Over the table's second column, for an env that lists its legal replies.
WITH_LEGAL_REPLIES = {
    "objective": "credit",
    "max_steps": 130,
    "num_generations": 4,
    "learning_rate": 2e-3,
    "format_warmup_steps": 6,
}


def defaults(with_labels: bool) -> dict[str, Any]:
    table = {f.name: f.default for f in fields(TrainConfig) if f.init and f.default is not MISSING}
    return table if with_labels else table | {f.name: v for f, v in _WITHOUT_LABELS.items()}


@dataclass
class TrainConfig(GRPOConfig):
    """The table of defaults, which docs/training.md explains.

    A task with labels gets the first, and any other environment plain on-policy GRPO. Until
    `train` has opened the environment, only an installed task is known to have labels.
    """

    env_id: str = _setting("CzechBeer-v0", "An id, or file.py:Name.", aliases=["--env"])
    env_args: str | None = _setting(None, "The task's arguments, as JSON.")
    eval_env_args: str | None = _setting(None, "Arguments that differ in evaluation, as JSON.")
    dataset: str | None = _setting(None, "A table of prompts or a hub id, in place of --env.")
    eval_dataset: str | None = _setting(None, "By default a fifth of --dataset is held out.")
    prompt_column: str | None = _setting(None, "By default prompt, or question.")
    reward: str | None = _setting(None, "Functions in TRL's form, as file.py:name,...")
    tools: str | None = _setting(None, "Functions for the model to call, as file.py:name,...")
    demos: str | None = _setting(None, "Worked examples: chats, a table or a saved evaluation.")
    max_turns: int = _setting(MAX_TURNS, "Turns after which an episode is ended.", least=1)
    history: str | None = _setting(None, "all, or last: only the latest observation is shown.")
    seeds: str | None = _setting(None, "Run once for each, as in 1,2,3, and report the spread.")
    max_eval_examples: int = _setting(300, "Cap on each evaluation; -1 for all.", plain=200)
    eval_steps: float = _setting(0.25, "Steps or share of the run between evaluations.", least=0)
    validation_size: int = _setting(0, "Train rows held back and scored beside eval.", least=0)
    calibration_size: int = _setting(0, "Train rows held back to calibrate confidence.", least=0)
    embedding_baseline: bool = _setting(False, "Also score all-MiniLM-L6-v2, which is a download.")
    fit_to_data: bool = _setting(False, "Choose prompt, batch and supervised steps for the data.")
    keep_best: bool = _setting(False, "Keep the adapter that is best on validation, in best/.")

    model_name_or_path: str = _setting("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub id or folder.")
    model_revision: str | None = _setting(None, "Branch, tag or commit of the model.")
    dtype: str = _setting("auto", "Of the frozen weights; auto is bfloat16 where it is native.")
    attn_implementation: str | None = _setting(None, "For passes that are not on the tree.")
    init_adapter: str | None = _setting(None, "Start from an earlier run's adapter.")
    lora_r: int = _setting(32, "LoRA rank.", plain=16, least=1)
    lora_alpha: int = _setting(32, "LoRA alpha.")
    lora_target_modules: list[str] | None = _setting(None, "By default all linear layers.")
    lora_layers: int = _setting(10, "Top layers that are adapted; 0 for all.", plain=0, least=0)

    format_warmup_steps: int = _setting(20, "Steps that teach the format.", plain=12, least=0)
    demo_steps: int | None = _setting(None, "By default they follow from the demos.", least=0)
    supervised_steps: int = _setting(0, "Steps on true labels before GRPO.", least=0)
    max_steps: int = _setting(240, "GRPO steps; -1 to go by num_train_epochs.", plain=150)
    prompts_per_step: int = _setting(20, "Unless a batch size is given.", plain=8, least=1)
    num_generations: int = _setting(16, "Replies for each prompt.", plain=8, least=2)
    per_device_train_batch_size: int | None = _setting(None, "Replies at once.", least=1)
    gradient_accumulation_steps: int = _setting(1, "Micro-batches in a step.", least=1)
    max_completion_length: int | None = _setting(None, "Tokens of one reply.", least=1)
    balance_batches: bool = _setting(True, "Take prompts from each label in turn.", plain=False)
    curriculum: bool = _setting(False, "Draw more prompts from the levels that are being learned.")
    word_dropout: float = _setting(0.0, "Share of a train text's words to leave out.", least=0)
    distractors: float = _setting(
        0.0, "Share of train texts that get a sentence of another.", least=0
    )
    objective: str | None = _setting(None, "advantage, likelihood, rehearsal or credit.")
    annealing: float = _setting(0.0, "Share of the run in which likelihoods sharpen.", least=0)
    sample_candidates: bool = _setting(True, "Sample only the task's candidates.", plain=False)
    explore_failed_groups: bool = _setting(True, "Try unsampled candidates.", plain=False)
    negative_advantages: bool = _setting(False, "Push down replies below the mean.", plain=True)
    scale_rewards: str = _setting("success", "success, none, group or batch.", plain="group")
    use_muon: bool = _setting(True, "Optimise with Muon; false uses --optim.")
    learning_rate: float = _setting(5e-3, "At its peak.", plain=7e-4)
    warmup_steps: float = _setting(8, "GRPO steps over which the learning rate rises.")

    share_prefixes: bool = _setting(True, "False uses TRL's sampling and log-probabilities.")
    skip_zero_advantage: bool = _setting(True, "Leave replies with no gradient out of the update.")
    tree_token_budget: int = _setting(2048, "Tokens computed at once.", plain=1536, least=1)
    prefix_cache_mb: int = _setting(2800, "Memory for the layers below the adapter; 0 for none.")
    use_cpu: bool | None = _setting(None, "By default a GPU is used, but not a Mac's.")
    num_threads: int | None = _setting(None, "Of each process; by default the free cores.", least=1)

    hub_token: str | None = _setting(None, "Better set HF_TOKEN. It is never saved.")
    # In this order, as TrlParser needs it.
    report_to: None | str | list[str] = _setting("wandb", "Where to log, or none.")  # noqa: RUF036
    project: str = _setting("guessgym", "W&B project, unless WANDB_PROJECT is set.")
    wandb_log_adapter: bool = _setting(False, "Also log the adapter as a W&B artifact.")
    logging_steps: float = _setting(1, "Steps between points of the training curves.")
    save_steps: float = _setting(50, "Steps between checkpoints.")
    save_total_limit: int | None = _setting(2, "Checkpoints kept; at least 2.")
    activation_checkpointing: bool | None = _setting(None, "Trade time for memory; off by default.")
    disable_dropout: bool = _setting(True, "Dropout would differ between shared and own prefixes.")

    def __new__(cls, *values: Any, **named: Any) -> Self:
        config = super().__new__(cls)
        config._given = {**dict(zip((f.name for f in fields(cls)), values, strict=False)), **named}
        return config

    def __post_init__(self) -> None:
        task = task_class(self.env_id) if find_task(self.env_id) and not self.dataset else None
        plain = {setting.name: value for setting, value in _WITHOUT_LABELS.items()}
        for name, value in (task.training_settings if task else plain).items():
            if name not in self._given:
                setattr(self, name, value)
        self._check_values()
        if isinstance(self.output_dir, os.PathLike):  # type: ignore[has-type]
            self.output_dir = os.fspath(self.output_dir)  # type: ignore[has-type]
        if isinstance(options := self.chat_template_kwargs, str):  # type: ignore[has-type]
            self.chat_template_kwargs = parse_task_arguments(options, "--chat_template_kwargs")
        # Before anything is derived. Ours are all kept, as their defaults may change.
        self.settings = {
            setting.name: copy.deepcopy(getattr(self, setting.name))
            for setting in fields(self)
            if setting.name in TrainConfig.__annotations__
            or getattr(self, setting.name) not in (setting.default, [], {})
        } | {"hub_token": None}
        self.task_arguments = parse_task_arguments(self.env_args, "--env_args")
        self.eval_arguments = parse_task_arguments(self.eval_env_args, "--eval_env_args")
        self._fit_machine()
        self._size_batch()
        if self.save_total_limit == 1:  # the older one goes before the newer is marked complete
            self.save_total_limit = 2
        # Evaluation is ours: greedy, through the environment, and always on the start.
        self.eval_strategy, self.eval_on_start = "no", False
        try:
            super().__post_init__()
        except (ValueError, ImportError) as error:
            raise InputError(str(error)) from None
        self._n_gpu: int = min(self.n_gpu, 1)  # TRL refuses several GPUs in one process
        self._made = {setting.name: getattr(self, setting.name) for setting in fields(self)}

    @property
    def given(self) -> dict[str, Any]:
        """The settings that the user chose, by argument or by assignment."""
        assigned = {n: v for n in self._made if (v := getattr(self, n)) is not self._made[n]}
        return {**self._given, **assigned}

    def changed(self, **settings: Any) -> "TrainConfig":
        return TrainConfig(**{**self.given, **settings})

    @property
    def prompts_per_generation(self) -> int:
        return int(self.generation_batch_size // self.num_generations)

    @property
    def steps_between_generations(self) -> float:
        steps: int = self.steps_per_generation * self.num_iterations
        return steps / int(self.gradient_accumulation_steps)

    def _check_values(self) -> None:
        for name, least in ((f.name, least) for f, least in _LEAST.items() if least is not None):
            value = getattr(self, name)
            if value is not None and (not isinstance(value, int | float) or value < least):
                raise InputError(f"--{name} must be a number of at least {least}, not {value!r}.")
        for name, known in _ONE_OF.items():
            if (value := getattr(self, name)) not in known:
                raise unknown(f"--{name}", str(value), filter(None, known))
        if self.use_liger_kernel and not is_liger_kernel_available():  # else it fails at step 1
            raise InputError("--use_liger_kernel needs the package liger-kernel.")
        if self.dataset and self._given.get("env_id", JOB) != JOB:
            raise InputError("Give --env or --dataset, not both.")
        for name in (n for n in JOB_SETTINGS if getattr(self, n) and not self.dataset):
            raise InputError(f"--{name} needs --dataset, a table of prompts.")
        if self.demo_steps and not self.demos:
            raise InputError("--demo_steps needs --demos.")
        if self.word_dropout >= 1:
            raise InputError("--word_dropout must be below 1.")
        if self.temperature <= 0:
            raise InputError("--temperature must be above 0, or a group's replies cannot differ.")
        if self.keep_best and not self.validation_size:
            raise InputError("--keep_best needs --validation_size: eval is never used to choose.")

    def _fit_machine(self) -> None:
        asked = None if self.use_cpu is None else "cpu" if self.use_cpu else accelerator()
        device = checked_device(asked)
        self.use_cpu = device.type == "cpu"
        if self.bf16 is None:  # type: ignore[has-type]
            native = device.type == "cuda" and best_dtype(device) == torch.bfloat16
            self.bf16 = native and not self.fp16 and self.dtype in ("auto", "bfloat16")
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing = False
        self.dataloader_pin_memory = False  # batches are lists of text
        if self.ddp_find_unused_parameters is None:  # type: ignore[has-type]
            self.ddp_find_unused_parameters = False

    def _size_batch(self) -> None:
        processes, group = int(os.environ.get("WORLD_SIZE", 1)), self.num_generations
        parts = processes * (self.steps_per_generation or self.gradient_accumulation_steps)
        if self.per_device_train_batch_size is None:
            prompts = (self.generation_batch_size or 0) // group or self.prompts_per_step
            self.per_device_train_batch_size = group * -(-prompts // parts)
        total = self.generation_batch_size or self.per_device_train_batch_size * parts
        if total % group:
            groups = [str(n) for n in range(2, total + 1) if total % n == 0][-6:]
            sizes = [n for n in range(1, total + group + 1) if n * parts % group == 0]
            nearest = sorted(sorted(sizes, key=lambda n: abs(n * parts - total))[:2])
            other = f", or --num_generations {' or '.join(groups)}" if groups else ""
            raise InputError(
                f"--num_generations {group} does not divide the batch of {total} replies. "
                f"Try --per_device_train_batch_size {' or '.join(map(str, nearest))}{other}."
            )
