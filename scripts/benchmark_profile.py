"""What a step of our trainer has to compute, and where its time goes."""

import signal
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from transformers import PreTrainedModel, TrainerCallback

from guessgym_train.engine.base import Pair
from guessgym_train.engine.tree.forward import decoder_layers
from guessgym_train.engine.tree.trie import PrefixTree
from guessgym_train.grpo.base import Batch, EngineTrainer

_REST = "the rest"
# Each part has the trainer's functions and files that count towards it. The innermost decides.
PARTS = {
    "head, softmax": ("head", "softmax", "draw"),
    "attention": ("attention", "attend", "attend_back", "blocks", "ranks", "spans"),
    "layers' matmuls": ("projection",),
    "norms, gates, copies": ("branch", "layer", "operations", "buffers", "activations", "plan"),
    _REST: (),
}
_PART_OF_NAME = {name: part for part, names in PARTS.items() for name in names}
_SECONDS_BETWEEN_SAMPLES = 0.005


class StepProfile(TrainerCallback):
    """Samples the stack during steps, and notes the replies that each trains on."""

    def __init__(self, trainer: EngineTrainer) -> None:
        self.flops: list[int] = []
        self._seconds = dict.fromkeys(PARTS, 0.0)
        self._model = trainer.model
        self._pairs: list[Pair] = []
        pairs_of = trainer._pairs

        def note_pairs(batch: Batch) -> list[Pair]:
            pairs = pairs_of(batch)
            self._pairs += pairs
            return pairs

        trainer._pairs = note_pairs  # type: ignore[method-assign]

    def shares(self) -> dict[str, float]:
        """Return each part's share of the time of all steps."""
        total = sum(self._seconds.values())
        return {part: seconds / total for part, seconds in self._seconds.items()}

    def on_step_begin(self, *args: object, **kwargs: object) -> None:
        self._pairs = []
        self._last_sample = time.perf_counter()
        signal.signal(signal.SIGALRM, self._sample)
        signal.setitimer(signal.ITIMER_REAL, _SECONDS_BETWEEN_SAMPLES, _SECONDS_BETWEEN_SAMPLES)

    def on_step_end(self, *args: object, **kwargs: object) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.flops.append(_least_flops(self._model, self._pairs))

    def _sample(self, _: int, frame: FrameType | None) -> None:
        now = time.perf_counter()
        seconds = now - self._last_sample
        self._last_sample = now
        self._seconds[_part_of(frame)] += seconds


def _part_of(innermost: FrameType | None) -> str:
    for frame, _ in traceback.walk_stack(innermost):
        code = frame.f_code
        if "guessgym_train" in code.co_filename:
            for name in (code.co_name, Path(code.co_filename).stem):
                if name in _PART_OF_NAME:
                    return _PART_OF_NAME[name]
    return _REST


def _least_flops(model: PreTrainedModel, pairs: Sequence[Pair]) -> int:
    """Count the weights' matmuls of one forward and one backward pass over each distinct prefix."""
    tree = PrefixTree()
    predicting = set(tree.predictors(pairs))
    # A weight costs two FLOPs in each pass, and two more for its own gradient.
    flops_a_node = 0
    for layer in decoder_layers(model):
        for weight in layer.parameters():
            flops_a_node += (6 if weight.requires_grad else 4) * weight.numel()
    flops_a_prediction = 4 * model.get_output_embeddings().weight.numel()
    return int(len(tree) * flops_a_node + len(predicting) * flops_a_prediction)
