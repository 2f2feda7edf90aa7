"""The lock that lets the threads of a server share `Agent`s and `Guesser`s.

An engine keeps a cache, and patches its model during a pass, so it serves one thread at a time.
There is one lock for all models because transformers changes PyTorch's defaults, such as the
dtype, for the whole process while it loads one. Little is lost, as one pass uses every core.
"""

import threading

MODEL_LOCK = threading.Lock()  # It is held for a load or a batch, and never while a tool runs.
