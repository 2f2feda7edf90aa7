"""The page of a game: watch the model play a held-out episode, or play it yourself."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

import gradio

from guessgym.calls import shown
from guessgym.episode import play, replying
from guessgym.game import REPLY_TOKENS, Game
from guessgym.rollouts import record, transcript
from guessgym.types import Case, Episode, Reply
from guessgym_train.predict.local import load_policy
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.reopening import reopen

_SECONDS_A_TURN = 0.7
_ONE_AT_A_TIME = {"concurrency_id": "model"}


def add_game(run: str, folder: RunFolder, device: str | None, trust: bool) -> None:
    game, settings = reopen(folder, trust=trust), folder.read_run().settings
    max_tokens = settings.max_completion_length or REPLY_TOKENS
    model, cases = load_policy(run, game, device).player(max_tokens), game.held_out(-1)

    def case(number: int | None) -> Case:
        if not number or not 1 <= number <= len(cases):
            raise gradio.Error(f"Choose an episode from 1 to {len(cases)}.", print_exception=False)
        return cases[number - 1]

    def replayed(number: int, replies: Sequence[str | Reply]) -> Episode:
        """An episode is its case and its replies, so nothing else is kept between requests."""
        remaining = iter(replies)
        [episode] = play(game, [case(number)], replying(lambda _: next(remaining, None)))
        return episode

    def after(number: int, replies: Sequence[str | Reply]) -> str:
        return _shown(game, replayed(number, replies))

    def watch(number: int) -> Iterator[tuple[str, list[str | Reply]]]:
        replies = [turn.reply for turn in play(game, [case(number)], model)[0].turns]
        for count in range(len(replies) + 1):
            yield after(number, replies[:count]), list(replies[:count])
            time.sleep(_SECONDS_A_TURN)

    def reply(
        number: int, replies: list[str | Reply], typed: str
    ) -> tuple[str, list[str | Reply], str]:
        if replayed(number, replies).ended:
            raise gradio.Error(
                "This episode is over. Play it again, or go to the next.", print_exception=False
            )
        if not typed.strip():
            raise gradio.Error("Type a reply first.", print_exception=False)
        replies = [*replies, game.typed(typed)]
        return after(number, replies), replies, ""

    replies = gradio.State([])
    with gradio.Row(equal_height=True):
        number = gradio.Number(1, label="Episode", precision=0)
        watching = gradio.Button("Watch the model", variant="primary")
        playing = gradio.Button("Play it yourself")
        gradio.Button("Next episode").click(lambda n: (n or 0) % len(cases) + 1, number, number)
    story = gradio.Textbox(
        after(1, []), label="Transcript", lines=12, interactive=False, elem_id="story"
    )
    typed = gradio.Textbox(label="Your reply", submit_btn=True)

    @gradio.render([number, replies], **_ONE_AT_A_TIME)
    def moves(shown: int | None, so_far: list[str | Reply]) -> None:
        episode = replayed(shown or 1, so_far)
        with gradio.Row():
            for move in () if episode.ended else episode.legal:
                button = gradio.Button(move, min_width=60)
                button.click(
                    partial(reply, typed=move),
                    [number, replies],
                    [story, replies, typed],
                    **_ONE_AT_A_TIME,
                )

    watching.click(watch, number, [story, replies], **_ONE_AT_A_TIME)
    begin = [playing.click, number.change]
    gradio.on(begin, lambda n: (after(n or 1, []), []), number, [story, replies], **_ONE_AT_A_TIME)
    typed.submit(reply, [number, replies, typed], [story, replies, typed], **_ONE_AT_A_TIME)


def _shown(game: Game, episode: Episode) -> str:
    said = transcript(episode)
    lines = [f"{'> ' if turn['role'] == 'assistant' else ''}{shown(turn)}" for turn in said]
    if episode.ended:
        rollout = record(game, episode)
        verdict = "Solved" if rollout.metrics[game.success_metric] == 1 else "Not solved"
        answer = f" The answer is {rollout.answer}." if rollout.answer else ""
        lines.append(f"\n{verdict}, for a reward of {rollout.reward:.2f}.{answer}")
    return "\n".join(lines)
