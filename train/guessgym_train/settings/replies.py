"""How many tokens a reply may have."""

from guessgym_train.settings.draft import Draft
from guessgym_train.settings.situation import Situation

SPARE_TOKENS = 4  # Beyond the longest well-formed reply.

# Where nothing shows how long a reply is, it may have at least so many.
_TOKENS_OF_A_TURN = 32
_TOKENS_OF_A_JOB = 64
_GOLD_REPLIES_READ = 2000


def reply_length(draft: Draft, situation: Situation) -> None:
    """A reply gets room for the longest that the game, its labels or the demos show."""
    if draft["max_completion_length"]:
        return
    lengths = [len(reply) for reply in situation.likely_replies]
    lengths += _gold_lengths(situation)
    if situation.demos:
        lengths.append(situation.demos.longest_reply)
    longest = max(lengths, default=0)

    if situation.likely_replies:
        limit = longest + SPARE_TOKENS
    elif situation.game.judge and not situation.demos:
        # Nothing shows the form of a reply, and the answer may be only a part of it.
        limit = max(2 * longest, _TOKENS_OF_A_JOB)
    else:  # Other values may take more tokens than those that were seen.
        limit = max(longest * 3 // 2, _TOKENS_OF_A_TURN)

    because = f"the longest known reply has {longest} tokens" if longest else "no reply is known"
    draft.choose({"max_completion_length": limit}, because)


def _gold_lengths(situation: Situation) -> list[int]:
    """Return the lengths of train's right replies, unless a closed set already has them all."""
    game = situation.game
    if not game.labels or not game.rows or game.choices.answers:
        return []
    lengths = []
    for example in game.rows.train[:_GOLD_REPLIES_READ]:
        if example.answer:
            lengths.append(len(situation.codec.reply(game.labels.gold_reply(example))))
    return lengths
