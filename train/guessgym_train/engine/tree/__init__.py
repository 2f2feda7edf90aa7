"""The engine that packs a batch into a prefix tree, and computes each distinct prefix once.

`engine.py` is the way in. `trie.py` is the tree, `sampler.py` draws replies on it, and `forward.py`
runs a model over its nodes, with the layers of `fused/` for the models of `families/`.
"""
