"""What a step of our trainer has to compute, and where its time goes."""

import signal
import time
import traceback
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from transformers import TrainerCallback

from guessgym_train.engine.base import Pair
from guessgym_train.engine.tree.forward import decoder_layers
from guessgym_train.engine.tree.trie import PrefixTree

# Each with the functions and files of the trainer that count towards it. The innermost decides.
PARTS = {
    "head, softmax": ("head", "softmax", "_draw"),
    "attention": ("attention", "attend", "attend_back", "blocks", "ranks"),
    "layers' matmuls": ("projection",),
    "norms, gates, copies": ("llama", "layers", "buffers", "activations", "plan"),
    "the rest": (),
}
_INTERVAL = 0.005


class StepProfile(TrainerCallback):
    """Samples the stack during steps, and notes the replies that each trains on."""

    def __init__(self, trainer: Any) -> None:
        self.seconds, self.flops = Counter[str](), list[int]()
        self._model, self._pairs, pairs_of = trainer.model, list[Pair](), trainer._pairs

        def noted(batch: Any) -> list[Pair]:
            pairs: list[Pair] = pairs_of(batch)
            self._pairs += pairs
            return pairs

        trainer._pairs = noted

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._pairs, self._last = [], time.perf_counter()
        signal.signal(signal.SIGALRM, self._sample)
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL, _INTERVAL)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)
        self.flops.append(_least_flops(self._model, self._pairs))

    def _sample(self, _: int, frame: FrameType | None) -> None:
        stack = (each.f_code for each, _ in traceback.walk_stack(frame))
        ours = (code for code in stack if "guessgym_train" in code.co_filename)
        names = (name for code in ours for name in (code.co_name, Path(code.co_filename).stem))
        parts = (part for name in names for part, own in PARTS.items() if name in own)
        before, self._last = self._last, time.perf_counter()
        self.seconds[next(parts, "the rest")] += self._last - before  # type: ignore[assignment]


def _least_flops(model: Any, pairs: Sequence[Pair]) -> int:
    """The weights' products of one forward and one backward pass over each distinct prefix."""
    tree, predicting = PrefixTree(), set[int]()
    for prompt, reply in pairs:
        predicting.update(tree.add(prompt + reply[:-1])[len(prompt) - 1 :].tolist())
    weights = [weight for layer in decoder_layers(model) for weight in layer.parameters()]
    of_a_node = sum((6 if weight.requires_grad else 4) * weight.numel() for weight in weights)
    of_the_head = 4 * model.get_output_embeddings().weight.numel()
    return int(len(tree) * of_a_node + len(predicting) * of_the_head)
