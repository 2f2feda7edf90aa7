"""A run as a model that other programs load, with all that it needs to reply alike.

`source.py` opens the run. `pretrained.py` writes it as a transformers folder, `gguf_file.py` as a
file for llama.cpp, and `ollama.py` writes the Modelfile that goes with that file.
"""

from guessgym_train.runs.export.pretrained import export

__all__ = ["export"]
