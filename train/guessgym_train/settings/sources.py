"""Where a run's settings come from: one list of sources, in order.

Every setting begins at its default in `TrainConfig`. Each source may then change it, and says why.
What the user chose stands.
"""

from collections.abc import Callable
from pathlib import Path

from guessgym.registry import parse_task_arguments
from guessgym_train.settings import batch, fitting, imitation, replies, searching, sizing
from guessgym_train.settings.checks import check_against_game, check_launch
from guessgym_train.settings.config import DEFAULTS_WITHOUT_LABELS, JOB_SETTINGS
from guessgym_train.settings.draft import Draft
from guessgym_train.settings.settings import USUAL_WITHOUT_LABELS, Settings
from guessgym_train.settings.situation import MODEL_FOR_JOBS, Situation

Source = Callable[[Draft, Situation], None]

_WITH_LEGAL_REPLIES = {
    "objective": "credit",
    "max_steps": 130,
    "num_generations": 4,
    "learning_rate": 2e-3,
    "format_warmup_steps": 6,
}


def kind_of_game(draft: Draft, situation: Situation) -> None:
    """Without labels, a run is plain on-policy GRPO."""
    if not situation.game.training.for_labels:
        draft.choose(DEFAULTS_WITHOUT_LABELS, USUAL_WITHOUT_LABELS)


def game_itself(draft: Draft, situation: Situation) -> None:
    """A task may bring settings, and an env its own limit on turns and its history."""
    game = situation.game
    because = "it suits jobs" if game.judge else f"it suits {Path(game.name).name}"
    draft.choose({"max_turns": game.max_turns, "history": game.history or "all"}, because)
    draft.choose(game.training.settings, because)


def legal_replies(draft: Draft, situation: Situation) -> None:
    """A game that lists its legal replies is learned turn by turn."""
    if situation.lists_legal_replies:
        because = "the env lists its legal replies"
        draft.choose(_WITH_LEGAL_REPLIES, because)
        draft.choose({"history": situation.game.history or "last"}, because)


def preset(draft: Draft, situation: Situation) -> None:
    """One of our presets, which `--config` names, wins over all of the above."""
    for name, choice in situation.request.preset.items():
        draft.choose({name: choice.value}, choice.source)


def starting_point(draft: Draft, situation: Situation) -> None:
    """A first adapter brings its base model, and it or demos make the warm-up harmful."""
    base = situation.base
    if draft["init_adapter"]:
        draft.choose({"model_name_or_path": base.name}, "--init_adapter was trained on it")
    elif base.name == MODEL_FOR_JOBS:
        draft.fill({"model_name_or_path": base.name}, "it is the default for jobs")
    draft.choose({"model_revision": base.revision}, "it is the model's commit today")

    if draft["init_adapter"] or situation.demos:
        draft.choose({"format_warmup_steps": 0}, "random replies would undo what is taught")
    if draft["format_warmup_steps"] and not situation.likely_replies:
        because = "the environment offers no random valid replies, so there is no warm-up"
        draft.overrule({"format_warmup_steps": 0}, because)


def tools_of_demos(draft: Draft, situation: Situation) -> None:
    """Demos teach the tools, and show how many turns an episode with them needs."""
    needs = situation.demos
    if needs is None or not situation.game.tools:
        return
    if not draft["init_adapter"]:
        draft.fill({"tool_prompt": "short"}, "the demos teach a fixed set of tools")
    # A model that errs tends to go on erring, so it gets only one turn to spare.
    draft.fill({"max_turns": needs.most_turns + 1}, "it follows from the demos")


def objective(draft: Draft, situation: Situation) -> None:
    """Among labels the right reply is imitated. Anywhere else, advantages are followed."""
    if draft["objective"]:
        return
    among_labels = draft["sample_candidates"] and len(situation.game.choices.candidates) > 1
    asks_for_advantages = draft["negative_advantages"] or draft["scale_rewards"] != "success"
    if among_labels and not asks_for_advantages and not draft["use_vllm"]:
        draft.choose({"objective": "likelihood"}, "the policy samples among labels")
    else:
        draft.choose({"objective": "advantage"}, "it is plain GRPO")


def constraints(draft: Draft, situation: Situation) -> None:
    """vLLM samples by itself, and so without our grammars."""
    if draft["use_vllm"]:
        draft.overrule({"constrain": False}, "vLLM samples the replies")


def evaluation(draft: Draft, situation: Situation) -> None:
    """Evaluation is ours, so TRL's `eval_strategy` can only turn it off."""
    if "eval_strategy" in situation.request and draft["eval_strategy"] == "no":
        draft.fill({"eval_steps": 0}, "--eval_strategy is no")


SOURCES: tuple[Source, ...] = (
    kind_of_game,
    game_itself,
    legal_replies,
    preset,
    starting_point,
    tools_of_demos,
    searching.rows_without_demos,
    sizing.model_size,
    imitation.steps_and_rate,
    fitting.fit_to_data,
    replies.reply_length,
    objective,
    batch.legal_replies_batch,
    batch.sharded_batch,
    batch.epochs,
    constraints,
    evaluation,
)


def choose_settings(situation: Situation) -> Settings:
    """Return the settings of a run. Nothing that it is given is changed."""
    draft = Draft(situation.request)
    for source in SOURCES:
        source(draft, situation)
    _spell_for_any_folder(draft, situation)
    check_against_game(draft, situation)

    settings = Settings.of(draft.choices)
    # This choice comes last, since it depends on how the others were fitted to the machine.
    if settings.quantize == "auto" and sizing.gains_by_int8(settings, situation):
        draft.overrule({"quantize": "int8"}, "it is about twice as fast on this processor")
        settings = Settings.of(draft.choices)
    check_launch(settings, situation.game)
    return settings


def _spell_for_any_folder(draft: Draft, situation: Situation) -> None:
    """Write each name as it was resolved, so that the run can be resumed from elsewhere."""
    game = situation.game
    draft.overrule({"env_id": game.name}, "it names the environment")
    draft.respell("model_name_or_path", situation.base.name)
    draft.respell("model_revision", situation.base.revision)
    for name in ("demos", "init_adapter"):
        if draft[name]:
            draft.respell(name, str(Path(draft[name]).expanduser().resolve()))
    if draft["dataset"]:
        for name in ("dataset", *JOB_SETTINGS):
            draft.respell(name, game.origin.arguments.get(name))
    if draft["chat_template_kwargs"]:
        options = parse_task_arguments(draft["chat_template_kwargs"], "--chat_template_kwargs")
        draft.respell("chat_template_kwargs", options)
