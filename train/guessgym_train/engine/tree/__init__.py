"""The shared-prefix path: sampling and log-probabilities on a trie of the batch."""
