"""`Settings`: the one frozen set of values that every part of a run reads."""

import copy
import json
from collections.abc import Mapping
from dataclasses import FrozenInstanceError, fields
from types import MappingProxyType
from typing import Any

import torch
from trl import GRPOConfig

from guessgym.data.splits import grouped
from guessgym.errors import InputError
from guessgym.secrets import masked
from guessgym_train.models.hardware import accelerator, best_dtype, checked_device
from guessgym_train.runs.checkpoints import STEPS
from guessgym_train.settings.batch import BatchSize
from guessgym_train.settings.config import DEFAULTS, OWN_SETTINGS, TrainConfig
from guessgym_train.settings.request import GIVEN, RESUMED, Choice

USUAL_WITHOUT_LABELS = "it is the default without labels"

_OF_ONE_COMMAND = ("output_dir", "resume_from_checkpoint", "hub_token", "trust")
_NOT_WORTH_SAYING = ("env_id", "model_revision")


class Settings(TrainConfig):
    """They are TRL's arguments too. `choices` has the source of each that is not at its default."""

    choices: Mapping[str, Choice]

    # A user may leave these open, but by now they are known.
    objective: str
    history: str
    demo_steps: int
    demo_learning_rate: float  # If there are demos.
    max_completion_length: int

    @classmethod
    def of(cls, choices: Mapping[str, Choice]) -> "Settings":
        """Return the settings with these values, fitted to the machine and checked by TRL."""
        values = {name: copy.deepcopy(choice.value) for name, choice in choices.items()}
        values["hub_token"] = None  # It is in the environment, since settings are saved.
        settings = cls(**values)
        settings.choices = MappingProxyType(dict(choices))  # From here on they are frozen.
        return settings

    def __post_init__(self) -> None:
        self._check_values()
        self._fit_machine()
        self.per_device_train_batch_size = BatchSize.of(vars(self)).per_device
        if self.save_total_limit == 1:  # The older one would go before the newer is complete.
            self.save_total_limit = 2
        # Evaluation is ours: it is greedy, goes through the environment, and includes the start.
        self.eval_strategy = "no"
        self.eval_on_start = False
        try:
            GRPOConfig.__post_init__(self)
        except (ValueError, ImportError) as error:
            raise InputError(str(error)) from None
        self._n_gpu: int = min(self.n_gpu, 1)  # TRL refuses several GPUs in one process.

    def __setattr__(self, name: str, value: object) -> None:
        if "choices" in vars(self):
            raise FrozenInstanceError(f"Settings are frozen, so {name} cannot be set.")
        super().__setattr__(name, value)

    def _fit_machine(self) -> None:
        if self.use_cpu is None:
            device = checked_device()
        else:
            device = checked_device("cpu" if self.use_cpu else accelerator())
        self.use_cpu = device.type == "cpu"

        if self.bf16 is None:  # type: ignore[has-type]
            card_has_bf16 = device.type == "cuda" and best_dtype(device) == torch.bfloat16
            self.bf16 = card_has_bf16 and not self.fp16 and self.dtype in ("auto", "bfloat16")
        if self.activation_checkpointing is None and self.gradient_checkpointing is None:
            self.activation_checkpointing = False
        if self.ddp_find_unused_parameters is None:  # type: ignore[has-type]
            self.ddp_find_unused_parameters = False
        self.dataloader_pin_memory = False  # TRL's batches are lists of text.

    @property
    def steps(self) -> dict[str, int]:
        """Return the number of steps of each stage that trains, in order."""
        return {stage: getattr(self, name) for stage, name in STEPS.items()}

    @property
    def prompts_per_generation(self) -> int:
        """Return the number of groups in a batch."""
        return int(self.generation_batch_size // self.num_generations)

    @property
    def cases_of_grpo(self) -> float:
        """Return how many cases GRPO draws in all."""
        micro_steps = self.max_steps * self.gradient_accumulation_steps
        batches = micro_steps / (self.steps_per_generation * self.num_iterations)
        return float(batches * self.prompts_per_generation)

    @property
    def weights_dtype(self) -> torch.dtype:
        """Return the type of the frozen weights."""
        dtype = (self.model_init_kwargs or {}).get("dtype", self.dtype)
        if dtype == "auto":
            return best_dtype(self.device)
        found: torch.dtype = getattr(torch, dtype) if isinstance(dtype, str) else dtype
        return found

    def to_store(self) -> dict[str, Any]:
        """Return what resuming needs, without what was fitted to this machine.

        Our own settings are stored even at their defaults, since a later release may change those.
        """
        values = {name: DEFAULTS[name] for name in OWN_SETTINGS}
        values |= {name: choice.value for name, choice in self.choices.items()}
        return {name: value for name, value in values.items() if name not in _OF_ONE_COMMAND}

    def to_log(self) -> dict[str, Any]:
        """Return every setting as JSON's plain values, with secrets masked."""
        names = {setting.name for setting in fields(self)}
        values = {name: value for name, value in self.to_dict().items() if name in names}
        plain: dict[str, Any] = json.loads(json.dumps(values, default=str))
        return masked(plain)

    def for_trainer(self, **changes: object) -> GRPOConfig:
        """Return a copy for a trainer, which changes its arguments and saves them.

        It is not constructed anew, since that would reset the launcher's state.
        """
        arguments = object.__new__(GRPOConfig)
        public = {name: value for name, value in vars(self).items() if name != "_arguments"}
        vars(arguments).update(public)
        vars(arguments).update(
            choices=None,
            env_args=None,  # These may hold secrets.
            eval_env_args=None,
            model_init_kwargs=None,  # The model is loaded by us,
            reward_weights=None,  # rewards are summed by us,
            push_to_hub=False,  # and we upload, and log to W&B.
            report_to=[name for name in self.report_to or () if name != "wandb"],
        )
        vars(arguments).update(changes)
        return arguments

    def explain(self) -> list[str]:
        """Return a line for each reason for which settings were chosen for the user."""
        chosen = [
            name
            for name, choice in self.choices.items()
            if choice.source not in (GIVEN, RESUMED, USUAL_WITHOUT_LABELS)
            and name not in _NOT_WORTH_SAYING
            and not _is_as_by_default(name, choice.value)
        ]
        lines = []
        for names in grouped(chosen, lambda name: self.choices[name].source):
            values = masked({name: self.choices[name].value for name in names})
            flags = " ".join(f"--{name} {_as_typed(value)}" for name, value in values.items())
            lines.append(f"{flags}: {self.choices[names[0]].source}.")
        return lines


def _is_as_by_default(name: str, value: object) -> bool:
    usual = {**DEFAULTS, "history": "all", "demo_steps": 0}
    return value == usual.get(name)


def _as_typed(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return f"{value:.3g}"
    return json.dumps(value, default=str)
