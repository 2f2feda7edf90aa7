"""The page of a game: watch the model play a held-out episode, or play it yourself."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import gradio

from guessgym.calls import shown
from guessgym.errors import first_few
from guessgym.game import REPLY_TOKENS
from guessgym.play import legal_move, play, replying
from guessgym.rollouts import transcript
from guessgym.types import Episode, Reply
from guessgym_train.demo.events import Updates, handle
from guessgym_train.demo.markup import Bubble, notice, render
from guessgym_train.demo.telling import can_be_drawn, outcome_of, rules_of
from guessgym_train.predict.local import load_policy
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.reopening import reopen

_SECONDS_A_TURN = 0.7
_MOST_MOVES_NAMED = 20


@dataclass(frozen=True)
class Position:
    """Where a visitor's game stands. An episode follows from these, so no env is kept for it."""

    number: int = 1  # Of the held-out episode, counted from 1.
    replies: tuple[Reply, ...] = ()
    by_model: bool = False


class GamePage:
    """Each visitor has a position of their own."""

    def __init__(self, run: str, folder: RunFolder, device: str | None, trust: bool) -> None:
        self._game = reopen(folder, trust=trust)
        self._cases = self._game.held_out(-1)
        max_tokens = folder.read_run().settings.max_completion_length or REPLY_TOKENS
        self._model = load_policy(run, self._game, device).player(max_tokens)
        stages = folder.read_stages().values()
        self._has_draws = can_be_drawn([rollout for stage in stages for rollout in stage])

    def lay_out(self) -> None:
        """Add the page's components and their events."""
        opening = self._replay(Position())
        self._position = gradio.State(Position())
        self._moves = gradio.State(opening.legal)

        how = "press a move or type it" if opening.legal else "type your reply"
        invitation = f"To play, {how} below. Or watch the model play the same episode."
        paragraphs = [rules_of(self._game), invitation]
        gradio.HTML(render("paragraphs.html", title="", paragraphs=paragraphs), elem_id="rules")
        self._transcript = gradio.HTML(_transcript(opening, "You"), elem_id="game")
        self._outcome = gradio.HTML(notice(), elem_id="outcome")
        self._notice = gradio.HTML(notice(), elem_id="message")
        gradio.render(self._moves, show_progress="hidden")(self._lay_out_moves)
        self._typed = gradio.Textbox(label="Your reply", placeholder="Type here", submit_btn="Send")
        with gradio.Row(equal_height=True):
            watch = gradio.Button("Watch the model", variant="primary", min_width=130)
            restart = gradio.Button("Start again", min_width=130)
            advance = gradio.Button("Next episode", min_width=130)
            self._number = gradio.Number(1, label="Episode", precision=0, min_width=130)
        self._controls = [self._typed, self._number, watch, restart, advance]

        self._outputs = [self._position, self._moves, self._transcript, self._outcome]
        self._outputs += [self._notice, *self._controls]
        handle([self._typed.submit], self._reply, [self._position, self._typed], self._outputs)
        handle([watch.click], self._watch, [self._position], self._outputs)
        handle([restart.click], self._restart, [self._position], self._outputs)
        handle([advance.click], self._advance, [self._position], self._outputs)
        handle([self._number.input], self._go_to, [self._number], self._outputs)

    def close(self) -> None:
        """Close the game's environments."""
        self._game.close()

    def _lay_out_moves(self, moves: tuple[str, ...]) -> None:
        with gradio.Row(elem_id="moves", visible=bool(moves)):
            for move in moves:
                button = gradio.Button(move)
                reply = partial(self._reply, typed=move)
                handle([button.click], reply, [self._position], self._outputs)

    def _go_to(self, number: int | None) -> Updates:
        if number is None or not 1 <= number <= len(self._cases):
            return {self._notice: notice(f"Choose an episode from 1 to {len(self._cases)}.")}
        return self._show(Position(number))

    def _restart(self, position: Position) -> Updates:
        return self._show(Position(position.number)) | {self._number: position.number}

    def _advance(self, position: Position) -> Updates:
        return self._restart(Position(position.number % len(self._cases) + 1))

    def _watch(self, position: Position) -> Iterator[Updates]:
        """Let the model play the episode, and show it a turn at a time with the controls off."""
        position = Position(position.number, by_model=True)
        yield self._show(position) | self._with_controls(on=False)
        try:
            [episode] = play(self._game, [self._cases[position.number - 1]], self._model)
        except Exception as error:  # The page must come back to life, whatever the env raises.
            failure = notice(f"The model's game failed ({type(error).__name__}: {error}).")
            yield self._show(Position(position.number)) | {self._notice: failure}
        else:
            for turn in episode.turns:
                time.sleep(_SECONDS_A_TURN)
                position = replace(position, replies=(*position.replies, turn.reply))
                yield self._show(position)
        yield self._with_controls(on=True)

    def _reply(self, position: Position, typed: str) -> Updates:
        """Play a person's reply. One that the game cannot take costs nothing."""
        episode = self._replay(position)
        if episode.ended or position.by_model:
            return {self._notice: notice("This episode is over. Start again, or go to the next.")}
        if not typed.strip():
            return {self._notice: notice("Type a reply first.")}

        meant = self._game.typed(typed)
        reply = Reply(meant) if isinstance(meant, str) else meant
        if episode.legal and legal_move(episode, reply.text) is None:
            moves = first_few(episode.legal, _MOST_MOVES_NAMED)
            return {self._notice: notice(f"“{typed}” is not a move. Choose one of {moves}.")}

        try:
            updates = self._show(replace(position, replies=(*position.replies, reply)))
        except Exception as error:  # An env may raise anything at a reply that it never met.
            problem = f"The game could not take that reply ({type(error).__name__}: {error})."
            return {self._notice: notice(f"{problem} Try another.")}
        return updates | {self._typed: ""}

    def _show(self, position: Position) -> Updates:
        episode = self._replay(position)
        player = "The model" if position.by_model else "You"
        outcome = ""
        if episode.ended:
            outcome = outcome_of(self._game, episode, player, self._has_draws)
        awaits_a_person = not episode.ended and not position.by_model
        return {
            self._position: position,
            self._moves: episode.legal if awaits_a_person else (),
            self._transcript: _transcript(episode, player),
            self._outcome: notice(outcome),
            self._notice: notice(),
        }

    def _with_controls(self, on: bool) -> Updates:
        return {control: gradio.update(interactive=on) for control in self._controls}

    def _replay(self, position: Position) -> Episode:
        replies = iter(position.replies)
        player = replying(lambda episode: next(replies, None))
        [episode] = play(self._game, [self._cases[position.number - 1]], player)
        return episode


def _transcript(episode: Episode, player: str) -> str:
    bubbles = []
    for message in transcript(episode):
        if message["role"] == "assistant":
            bubbles.append(Bubble("reply", player, shown(message)))
        else:
            bubbles.append(Bubble("given", "Game", shown(message)))
    return render("transcript.html", bubbles=bubbles)
