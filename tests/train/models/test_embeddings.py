"""The linear baselines, on frozen features and on word counts."""

import numpy as np

from guessgym import Example
from guessgym.evaluation.classical import tfidf_answers
from guessgym_train.models.embeddings import linear_answers


def test_many_labels_with_one_example_each_are_told_apart_without_a_warning(recwarn):
    labels = [f"brand {number}" for number in range(30)]
    train = [Example(id=label, text=label, answer=label) for label in labels]
    features = np.eye(len(labels), dtype=np.float32)
    assert linear_answers(features, train, features) == labels
    assert tfidf_answers(train, train) == labels
    assert not recwarn
