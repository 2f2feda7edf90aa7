"""A decoder layer with its backward pass written out, for the families in `families/`.

A layer is two residual branches (`branch.py`), each around one operation (`operations.py`). Its
backward pass needs only its input and the results of a few matmuls, a third of what autograd would
keep. Those can come from sampling, so that the update runs no forward pass (`layer.py`).
"""
