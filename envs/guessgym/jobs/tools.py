"""Where `guessgym_train.predict.agent` finds the toolbox."""

from guessgym.tools.toolbox import Toolbox

__all__ = ["Toolbox"]
