"""What word counts alone say about a dataset."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.preprocessing import OneHotEncoder, normalize
from sklearn.svm import LinearSVC

from guessgym.batching import batched
from guessgym.task import Example

MAX_TRAIN_EXAMPLES = 20_000  # This keeps an audit to seconds.
_MAX_SVM_LABELS = 500  # An SVM holds a dense weight for each label and feature.
# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no spaces between words.
_UNSPACED = (
    "\u0e00-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f"
    "\U00020000-\U0003ffff"
)
_WORD = rf"[^\W{_UNSPACED}]+"
# Punctuation is often the shortcut in a dataset. A character of those scripts counts as a word.
_WORD_OR_MARK = re.compile(rf"{_WORD}|\S")
_SPACED_WORD = re.compile(_WORD)
_CHARACTER_PAIR = re.compile(rf"(?=([{_UNSPACED}]{{2}}))")
_NEAR_OVERLAP = 0.8
_SHORTCUT_WORDS = 2000  # Only the commonest words are tried as shortcuts.
_BLOCK = 256  # So many rows are compared with all the others at once, which bounds memory.


@contextmanager
def allowing_rare_labels() -> Iterator[None]:
    """Keep scikit-learn from warning that labels with few examples each look like a regression."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The number of unique classes")
        yield


def tfidf_answers(train: Sequence[Example], held_out: Sequence[Example]) -> list[str]:
    """Return what a linear SVM on TF-IDF features of words and word pairs answers.

    With very many labels, the label whose mean text is nearest answers instead.
    """
    train = train[:MAX_TRAIN_EXAMPLES]
    labels = [example.answer for example in train]
    if len(set(labels)) < 2 or not held_out:
        return labels[:1] * len(held_out)

    vectorizer = TfidfVectorizer(
        token_pattern=_WORD_OR_MARK.pattern, ngram_range=(1, 2), sublinear_tf=True
    )
    train_features = vectorizer.fit_transform(_texts(train))
    eval_features = vectorizer.transform(_texts(held_out))
    if len(set(labels)) > _MAX_SVM_LABELS:
        return _nearest_centroids(train_features, labels, eval_features)
    with allowing_rare_labels():
        classifier = LinearSVC(random_state=0).fit(train_features, labels)
    return [str(answer) for answer in classifier.predict(eval_features)]


def _nearest_centroids(
    train_features: csr_matrix, labels: Sequence[str], eval_features: csr_matrix
) -> list[str]:
    """Classify as scikit-learn's `NearestCentroid` does, but with sparse centroids."""
    names, has_label = _one_hot(labels)
    centroids = normalize(has_label.T @ train_features).T.tocsr()
    answers = []
    for rows in batched(range(eval_features.shape[0]), _BLOCK):
        similarities = (eval_features[rows] @ centroids).toarray()
        answers += [names[nearest] for nearest in similarities.argmax(axis=1)]
    return answers


def best_single_word(train: Sequence[Example], held_out: Sequence[Example]) -> tuple[str, float]:
    """Return the word whose presence best predicts train's labels, and its accuracy on eval."""
    train = train[:MAX_TRAIN_EXAMPLES]
    names, has_label = _one_hot([example.answer for example in train])
    vectorizer = CountVectorizer(
        analyzer=_words_and_marks, binary=True, max_features=_SHORTCUT_WORDS
    )
    has_word = vectorizer.fit_transform(_texts(train))

    # Both count texts, with a row for each word and a column for each label.
    with_word = (has_word.T @ has_label).toarray()
    without_word = np.asarray(has_label.sum(axis=0)) - with_word
    right_in_train = with_word.max(axis=1) + without_word.max(axis=1)
    word = int(right_in_train.argmax())
    if_present = names[with_word[word].argmax()]
    if_absent = names[without_word[word].argmax()]

    is_present = vectorizer.transform(_texts(held_out))[:, [word]].toarray().ravel()
    is_right = [
        example.answer == (if_present if present else if_absent)
        for example, present in zip(held_out, is_present, strict=True)
    ]
    return str(vectorizer.get_feature_names_out()[word]), float(np.mean(is_right))


def near_duplicates(
    train: Sequence[Example], held_out: Sequence[Example]
) -> Iterator[tuple[Example, Example]]:
    """Yield each eval example that nearly copies one in train, together with that one.

    The two have the same answer, and share 80% of their words.
    """
    train = train[:MAX_TRAIN_EXAMPLES]
    if not train or not held_out:
        return
    examples = [*train, *held_out]
    vectorizer = CountVectorizer(analyzer=_words, binary=True, dtype=np.float32)
    has_word = vectorizer.fit_transform(_texts(examples))
    word_counts = np.asarray(has_word.sum(axis=1)).ravel()
    _, answer_numbers = np.unique([example.answer for example in examples], return_inverse=True)

    train_rows = slice(0, len(train))
    train_words = has_word[train_rows].T.tocsr()
    for rows in batched(range(len(train), len(examples)), _BLOCK):
        # Each of these has a row for each eval example, and a column for each one of train.
        in_both = (has_word[rows] @ train_words).toarray()
        in_either = word_counts[rows, None] + word_counts[train_rows] - in_both
        same_answer = answer_numbers[rows, None] == answer_numbers[train_rows]
        overlaps = np.where(same_answer, in_both / np.maximum(in_either, 1), 0)
        for row, overlap in zip(rows, overlaps, strict=True):
            if overlap.max() >= _NEAR_OVERLAP:
                yield examples[row], train[overlap.argmax()]


def _one_hot(labels: Sequence[str]) -> tuple[list[str], csr_matrix]:
    """Return the distinct labels, and a matrix that marks each example's label among them."""
    encoder = OneHotEncoder()
    has_label = encoder.fit_transform([[label] for label in labels])
    return [str(name) for name in encoder.categories_[0]], has_label


def _words_and_marks(text: str) -> list[str]:
    return _WORD_OR_MARK.findall(text.lower()) + _CHARACTER_PAIR.findall(text)


def _words(text: str) -> list[str]:
    """Return the text's words, or the whole text if it has none.

    Pairs of characters stand in for unspaced words, since any two texts share single ones.
    """
    words = _SPACED_WORD.findall(text.lower()) + _CHARACTER_PAIR.findall(text)
    return words or [text]


def _texts(examples: Sequence[Example]) -> list[str]:
    return [example.text for example in examples]
