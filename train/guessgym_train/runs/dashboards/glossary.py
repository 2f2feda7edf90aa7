"""What the report's words mean, for a reader who has not read the manual."""

_ROWS = {
    "base": "The model before this run trained it.",
    "first adapter": "The model as the earlier run that this one started from had left it.",
    "after warm-up": "After a few steps that teach only the form of a reply, and no right answer.",
    "after demos": "After imitating the worked examples.",
    "supervised": "After being shown the right answers of the train rows.",
    "after GRPO": (
        "After reinforcement learning. In GRPO the model tries each prompt several times, and is "
        "moved towards the tries that earned more reward than the others."
    ),
    "evaluation": "The model as `guessgym eval` scored it.",
    "chance": "A baseline that gives well-formed replies at random.",
    "majority": "A baseline that always gives the commonest answer of the train rows.",
    "TF-IDF": "A baseline: a classic classifier that counts words and is shown the right answers.",
}

_COLUMNS = {
    "reward": "The mean of what the environment paid for an episode. Training tries to raise it.",
    "format": "The share of replies that have the form that was asked for, right or not.",
    "names_a_label": "The share of replies whose guess is one of the known labels.",
    "weighted": "What the guesses earned, where some levels pay more than others.",
    "hints": "How many hints the model asked for in an episode, on average.",
    "turns": "How many replies the model gave in an episode, on average.",
}


def row_meaning(title: str) -> str:
    """Explain a row of the table of scores, which is a stage or a baseline."""
    if title.startswith("model, "):
        return "The trained model, with its first replies made for it as the name says."
    return _ROWS.get(title, "A baseline: a simpler method, scored on the same examples.")


def column_meaning(title: str) -> str:
    """Explain a metric that is shown beside the headline."""
    return _COLUMNS.get(title, "A metric of the environment's own.")


def headline_meaning(metric: str) -> str:
    """Explain the metric that a score leads with."""
    if metric == "reward":
        return f"{_COLUMNS['reward']} It is graded, so no reply counts as simply right or wrong."
    return "The share of examples that the model got right. 1.000 means all of them."
