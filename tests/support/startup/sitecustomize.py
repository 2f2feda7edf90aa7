"""Python imports this in each process that a test starts, and it spares them two seconds each.

Such a process does little but import libraries and end, and both set off garbage collections.
"""

import atexit
import gc

gc.set_threshold(200_000)
atexit.register(gc.freeze)
