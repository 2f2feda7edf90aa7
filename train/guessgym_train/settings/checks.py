"""Refusing settings that cannot work together, before any time is spent."""

from transformers.utils import is_liger_kernel_available

from guessgym.errors import InputError
from guessgym.game import Game
from guessgym.jobs.game import JobGame
from guessgym_train.grpo.obstacles import is_sharded
from guessgym_train.settings.draft import Draft
from guessgym_train.settings.replies import SPARE_TOKENS
from guessgym_train.settings.settings import Settings
from guessgym_train.settings.situation import Situation

NO_MUON = (
    "Muon needs whole matrices, which sharding or this adapter does not give. "
    "Pass --use_muon false and a --learning_rate near 1e-4."
)


def check_against_game(draft: Draft, situation: Situation) -> None:
    """Refuse a setting that needs another one, or something that the game lacks."""
    game = situation.game
    if draft["demo_steps"] and not situation.demos:
        raise InputError("--demo_steps needs --demos.")
    if draft["keep_best"] and not draft["validation_size"]:
        raise InputError("--keep_best needs --validation_size: eval is never used to choose.")
    if draft["use_liger_kernel"] and not is_liger_kernel_available():
        raise InputError("--use_liger_kernel needs the package liger-kernel.")

    if draft["supervised_steps"] and not game.labels:
        raise InputError("--supervised_steps needs labels, and this environment has none.")
    if draft["calibration_size"] and not game.classes:
        raise InputError("--calibration_size needs a task with a set of labels.")
    has_texts = game.has_examples and not game.shows_photos
    for name in ("word_dropout", "distractors"):
        if draft[name] and not has_texts:
            raise InputError(f"--{name} needs a Task or a --dataset, with texts to vary.")

    if draft["objective"] == "credit" and not situation.lists_legal_replies:
        raise InputError('--objective credit needs an env that lists its info["legal_replies"].')
    if draft["use_vllm"] and situation.lists_legal_replies:
        raise InputError("vLLM cannot sample among an env's legal replies. Leave --use_vllm out.")


def check_launch(settings: Settings, game: Game) -> None:
    """Refuse what cannot be done with sharded weights, or with one vLLM server for all."""
    uses_vllm_server = settings.use_vllm and settings.vllm_mode == "server"
    generates_in_step = is_sharded(settings) or uses_vllm_server
    if generates_in_step and settings.world_size > 1 and not game.one_turn:
        raise InputError("Episodes of several turns cannot use sharded weights or a vLLM server.")
    if settings.quantize == "int8" and (is_sharded(settings) or not settings.use_cpu):
        raise InputError("--quantize int8 runs on a CPU, and with weights that are not sharded.")
    if settings.keep_best and is_sharded(settings):
        raise InputError("--keep_best cannot save sharded weights.")
    if settings.use_muon and is_sharded(settings):
        raise InputError(NO_MUON)


def remarks(settings: Settings, situation: Situation) -> list[str]:
    """Return a sentence on each choice that is no setting, or that does less than it seems."""
    request = situation.request
    said = []
    game = situation.game
    if isinstance(game, JobGame) and game.chosen_reward:
        said.append(f"The rows' answers are the demos, and call for --reward {game.chosen_reward}.")
    if "epoch" in str(request["eval_strategy"]).lower():
        said.append(
            "--eval_strategy has no effect: --eval_steps sets when the policy is evaluated."
        )

    has_choices = len(situation.game.choices.answers) > 1
    if has_choices and settings.sample_candidates and not settings.use_vllm:
        longest = max(len(reply) for reply in situation.likely_replies)
        has_room_to_reason = settings.max_completion_length > longest + SPARE_TOKENS
        if has_room_to_reason and "sample_candidates" not in request:
            said.append(
                "Training samples only bare answers, whatever --max_completion_length allows. "
                "To let the model reason, add --sample_candidates false."
            )
    return said
