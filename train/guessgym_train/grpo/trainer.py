"""`trl.GRPOTrainer`, with its sampling and its log-probabilities on a prefix tree."""

import functools
import inspect
import warnings
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import trl
from transformers import TrainerCallback

from guessgym_train.engine.base import Pair, Sampling
from guessgym_train.engine.cores import sharing_cores
from guessgym_train.engine.safety import tree_obstacle
from guessgym_train.engine.tree.engine import TreeEngine
from guessgym_train.engine.tree.kernels.packing import checksums
from guessgym_train.engine.tree.speculation import RecentReplies
from guessgym_train.grpo import obstacles
from guessgym_train.grpo.base import Batch, EngineTrainer, update_budget

_LEAST_TOKEN_BUDGET = 1536
_SCORING = inspect.signature(trl.GRPOTrainer._get_per_token_logps_and_entropies)
_KNOWN_OPTIONS = (*list(_SCORING.parameters)[:8], "sampling_mask")  # the others are of images
_STEP = (
    "training_step",
    "_prepare_inputs",
    "compute_loss",
    "_compute_loss",
    "_get_per_token_logps_and_entropies",
)
_ADAPTER_STATE = ("training", "scaling", "_active_adapter", "_disable_adapters", "merged_adapters")


class _Fingerprint(NamedTuple):
    """While it stays the same, so does what a model computes."""

    step: int
    model_id: int
    adapters: list[str]
    weights: bytes

    @classmethod
    def of(cls, model: Any, step: int) -> "_Fingerprint":
        parts = list(map(vars, model.modules()))
        adapters = [str(part[name]) for part in parts for name in _ADAPTER_STATE if name in part]
        held = (part[kind].values() for part in parts for kind in ("_parameters", "_buffers"))
        sums = checksums(dict.fromkeys(each for each in chain(*held) if each is not None))
        return cls(step, id(model), adapters, sums.cpu().numpy().tobytes())


class GRPOTrainer(EngineTrainer):
    """TRL's arguments, algorithm, logs and checkpoints, computing each distinct prefix once.

    Whatever is not known to give TRL's result on the tree takes TRL's own path, which is decided
    anew for each batch. `tree_obstacle` is None, or else the latest reason for that.
    """

    _token_budget: int | None = None  # by default, what the user's own micro-batch holds

    @functools.wraps(trl.GRPOTrainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._reasons_said: set[str] = set()
        self._begin()

    def train(self, *args: Any, **kwargs: Any) -> Any:
        self._begin()
        try:
            with sharing_cores(self._engine):
                return super().train(*args, **kwargs)
        finally:
            self._engine = TreeEngine(self.model, 0, RecentReplies())  # frees its buffers

    def _keeps_balancing_loss(self) -> bool:
        return True

    def _begin(self) -> None:
        self._engine = TreeEngine(self.model, 0, RecentReplies())
        self._fingerprint: _Fingerprint | None = None
        self.tree_obstacle: str | None = None
        if self._stays_on_tree(self._obstacle(self.model, 0, self.aux_loss_enabled)):  # noqa: SIM102
            if not (self.use_vllm or self.use_transformers_continuous_batching):
                self._stays_on_tree(obstacles.sampling_of(self.model, self.generation_config))

    def _stays_on_tree(self, reason: object) -> bool:
        if not isinstance(reason, str):
            return True
        self.tree_obstacle = reason
        if reason not in self._reasons_said and self.accelerator.is_main_process:
            self._reasons_said.add(reason)
            warnings.warn(f"Not sharing prefixes, since {reason}. Using TRL's path.", stacklevel=4)
        return False

    def _obstacle(self, model: Any, longest: int, balancing_loss: bool = False) -> str | None:
        temperature = obstacles.scoring_temperature(model)
        balancing_loss = balancing_loss and not obstacles.lacks_experts(model)
        return (
            obstacles.settings_obstacle(self.args)
            or ("the experts' balancing loss is on (router_aux_loss_coef)" * balancing_loss)
            or tree_obstacle(model, longest)
            or (temperature if isinstance(temperature, str) else None)
        )

    def _refresh(self, row_tokens: int) -> None:
        """Drops what was computed with other weights, however they came to change."""
        engine, model = self._engine, self.model
        own = self.args.per_device_train_batch_size * row_tokens
        engine.token_budget = self._token_budget or max(own, _LEAST_TOKEN_BUDGET)
        if (fingerprint := _Fingerprint.of(model, self.state.global_step)) != self._fingerprint:
            engine.model, self._fingerprint = model, fingerprint
            engine.reset(update_budget(model, engine.token_budget) * model.training)

    def _sampling(self, prompts: list[list[int]], images: Any) -> Sampling | None:
        sampling = obstacles.sampling_of(self.model, self.generation_config)
        width = max(map(len, prompts)) + getattr(sampling, "max_new_tokens", 0)
        reason = "the prompts hold images" if images else self._obstacle(self.model, width)
        if not self._stays_on_tree(reason or sampling) or isinstance(sampling, str):
            return None
        self._refresh(width)
        return sampling

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> Any:
        """TRL calls this for the loss, and before it for the old and the reference policy."""
        if self._window and self._loss_batch:
            return *self._in_rows(self._loss_batch, self._window.take()), self._no_loss()
        given = _SCORING.bind(self, *args, **kwargs).arguments
        wrapper, width = given["model"], given["logits_to_keep"]
        batches: list[Batch] = [{"sampling_mask": given.get("sampling_mask")}]
        for part, whole in (("ids", given["input_ids"]), ("mask", given["attention_mask"])):
            batches[0] |= {
                f"prompt_{part}": whole[:, :-width],
                f"completion_{part}": whole[:, -width:],
            }
        if self._loss_batch and self._step_is_trls_own():
            batches = self._with_later_micro_batches(self._loss_batch)
        model = (
            wrapper.module
            if isinstance(wrapper, torch.nn.parallel.DistributedDataParallel)
            else wrapper
        )
        longest = max(b["prompt_ids"].shape[1] + b["completion_ids"].shape[1] for b in batches)
        images = any(value is not None for n, value in given.items() if n not in _KNOWN_OPTIONS)
        paddings = (
            obstacles.padding_obstacle(model, b["prompt_mask"], b["completion_mask"])
            for b in batches
        )
        reason = "the prompts hold images" * images or self._obstacle(
            model, longest, given.get("compute_aux_loss", False)
        )
        if not self._stays_on_tree(reason or next(filter(None, paddings), None)):
            return super()._get_per_token_logps_and_entropies(*args, **kwargs)
        if model is self.model and torch.is_grad_enabled():
            self._refresh(longest)
            engine = self._engine
        else:
            engine = TreeEngine(model, self._engine.token_budget or _LEAST_TOKEN_BUDGET)
        logprobs, entropy, _ = self._score(
            engine,
            wrapper,
            batches,
            temperature=obstacles.scoring_temperature(model),
            entropy_gradient=self._entropy_bonus_enabled or batches[0] is not self._loss_batch,
        )
        return logprobs, entropy if given.get("compute_entropy") else None, self._no_loss()

    def _no_loss(self) -> torch.Tensor:
        return torch.zeros((), device=self.accelerator.device)

    def _step_is_trls_own(self) -> bool:
        """Only then can nothing tell whether its micro-batches were scored together."""
        return not (
            any(
                getattr(getattr(self, n), "__func__", None) is not getattr(GRPOTrainer, n)
                for n in _STEP
            )
            or any(
                getattr(each.on_substep_end, "__func__", None) is not TrainerCallback.on_substep_end
                for each in self.callback_handler.callbacks
            )
            or any(
                w._backward_hooks or w._post_accumulate_grad_hooks for w in self.model.parameters()
            )
        )

    def _pairs(self, batch: Batch) -> list[Pair]:
        columns = (batch["prompt_ids"], batch["prompt_mask"], batch["completion_ids"])
        rows = (column.cpu().numpy() for column in (*columns, self._scored_tokens(batch)))
        pairs = []
        for ids, kept, completion, scored in zip(*rows, strict=True):
            prompt, tokens = tuple(ids[kept > 0].tolist()), tuple(completion.tolist())
            edges = np.flatnonzero(np.diff(scored, prepend=False, append=False)).reshape(-1, 2)
            pairs += [(prompt + tokens[:start], tokens[start:end]) for start, end in edges]
        return pairs
