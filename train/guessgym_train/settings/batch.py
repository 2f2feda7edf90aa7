"""The size of a batch, and the sources of settings that depend on it."""

import math
import os
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from guessgym.errors import InputError
from guessgym.play import play, replying
from guessgym.types import Case, Episode
from guessgym_train.engine.tree.trie import count_nodes
from guessgym_train.settings.draft import Draft
from guessgym_train.settings.situation import Situation

# A step of a game with legal replies shows the model about so many distinct tokens at first.
_TOKENS_OF_A_STEP = 900
_FEWEST_SEEDS = 2
_MOST_SEEDS = 16
_SEEDS_TRIED = 6


@dataclass(frozen=True)
class BatchSize:
    """How the replies of one generation are spread over processes and micro-batches."""

    per_device: int  # The replies of one micro-batch in one process.
    micro_batches: int
    prompts: int

    @classmethod
    def of(cls, values: Mapping[str, Any] | Draft) -> "BatchSize":
        """Work it out from `prompts_per_step`, unless TRL's own sizes are given."""
        group = values["num_generations"]
        replies = values["generation_batch_size"]
        per_device = values["per_device_train_batch_size"]
        micro_batches = values["steps_per_generation"] or values["gradient_accumulation_steps"]
        parts = _processes() * micro_batches

        if per_device is None:
            prompts = (replies or 0) // group or values["prompts_per_step"]
            per_device = group * math.ceil(prompts / parts)
        replies = replies or per_device * parts
        if replies % group:
            raise _uneven_groups(replies, group, parts)
        return cls(per_device, max(replies // (per_device * _processes()), 1), replies // group)


def _processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def _uneven_groups(replies: int, group: int, parts: int) -> InputError:
    """Return the error for a batch that is no whole number of groups, with what would work."""
    sizes = [size for size in range(1, replies + group + 1) if size * parts % group == 0]
    nearest = sorted(sizes, key=lambda size: abs(size * parts - replies))[:2]
    advice = "--per_device_train_batch_size " + " or ".join(str(size) for size in sorted(nearest))

    divisors = [divisor for divisor in range(2, replies + 1) if replies % divisor == 0]
    if divisors:
        advice += ", or --num_generations " + " or ".join(str(each) for each in divisors[-6:])
    return InputError(
        f"--num_generations {group} does not divide the batch of {replies} replies. Try {advice}."
    )


def legal_replies_batch(draft: Draft, situation: Situation) -> None:
    """With legal replies, a step gets as many seeds as make any game take about as long."""
    if not situation.lists_legal_replies or "prompts_per_step" in situation.request:
        return
    rng = random.Random(0)

    def random_move(episode: Episode) -> str | None:
        return rng.choice(episode.legal) if episode.legal else None

    game = situation.game.with_turns(draft["max_turns"], draft["history"])
    cases = [Case("train", position) for position in range(_SEEDS_TRIED)]
    episodes = play(game, cases * draft["num_generations"], replying(random_move))
    prompts = {situation.codec.prompt(turn.messages) for each in episodes for turn in each.turns}

    seeds = round(_TOKENS_OF_A_STEP * _SEEDS_TRIED / count_nodes(sorted(prompts)))
    draft.choose(
        {"prompts_per_step": min(max(seeds, _FEWEST_SEEDS), _MOST_SEEDS)},
        f"a step then shows the model about {_TOKENS_OF_A_STEP} tokens",
    )


def sharded_batch(draft: Draft, situation: Situation) -> None:
    """Sharded weights go without the prefix tree, so a micro-batch is one group."""
    by_launcher = any(
        os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true"
        for name in ("FSDP", "DEEPSPEED")
    )
    by_setting = draft["fsdp"] or draft["deepspeed"] or draft["parallelism_config"]
    if (by_launcher or by_setting) and "per_device_train_batch_size" not in situation.request:
        micro_batches = math.ceil(draft["prompts_per_step"] / _processes())
        draft.fill({"gradient_accumulation_steps": micro_batches}, "the weights are sharded")


def epochs(draft: Draft, situation: Situation) -> None:
    """`num_train_epochs` becomes a number of steps."""
    request = situation.request
    by_epochs = request.gives_now("num_train_epochs") and not request.gives_now("max_steps")
    if not by_epochs and draft["max_steps"] >= 0:
        return
    size = BatchSize.of(draft)
    batches = draft["num_train_epochs"] * situation.game.size("train") / size.prompts
    micro_steps = batches * size.micro_batches * draft["num_iterations"]
    steps = math.ceil(micro_steps / draft["gradient_accumulation_steps"])
    draft.overrule({"max_steps": steps}, f"that is {draft['num_train_epochs']:g} epochs")
