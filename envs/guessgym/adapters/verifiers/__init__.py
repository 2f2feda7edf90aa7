"""verifiers 0.3 (`legacy`) and 0.4 (`v1`): our tasks out, and other people's environments in."""

from collections.abc import Mapping
from typing import Any

from guessgym.game import Game


def foreign_game(env_id: str, for_split: Mapping[str, Mapping[str, Any]]) -> Game:
    """Open an installed verifiers environment, given its arguments for each split."""
    # verifiers is optional, and each version's adapter imports only under that version.
    import verifiers

    from guessgym.adapters.verifiers.bridge import bridged_game

    if hasattr(verifiers, "SingleTurnEnv"):
        from guessgym.adapters.verifiers.in_legacy import load_problems
    else:
        from guessgym.adapters.verifiers.in_v1 import load_problems
    train, held_out = load_problems(env_id, for_split)
    return bridged_game(train, held_out)
