"""verifiers 0.3 (`legacy`) and 0.4 (`v1`): our tasks out, and other people's environments in."""

from collections.abc import Mapping
from typing import Any

from guessgym.game import Game


def foreign_game(env_id: str, for_split: Mapping[str, Mapping[str, Any]]) -> Game:
    import verifiers

    from guessgym.adapters.verifiers.bridge import bridged_game

    if hasattr(verifiers, "SingleTurnEnv"):
        from guessgym.adapters.verifiers.in_legacy import episodes
    else:
        from guessgym.adapters.verifiers.in_v1 import episodes
    return bridged_game(*episodes(env_id, for_split))
