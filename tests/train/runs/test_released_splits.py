"""The splits of released runs, which stored no list of rows, are found again."""

import pytest

from guessgym.jobs.game import job_game
from guessgym.loader import open_game
from guessgym.tools.toolbox import Toolbox
from guessgym_train.runs.migrations import released_split
from released_splits import summary, write_cases

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")

# The `data_hash` and the `summary` that 1a617a3 computed.
RELEASED = {
    "starter": ("3542dd389b9d", "e37bdb38e068"),
    "beer": ("5e84e83ca80a", "1aad8e9864c7"),
    "beer-stable": ("523a9533076b", "ac1a8beb1068"),
    "beer-eval-file": ("645cb8f4e8db", "c1d5d70139a6"),
    "hints": ("64844411d523", "45c2fce1fda3"),
    "hints-stable": ("fe3ea0fd17ec", "0f268fc098ab"),
    "classify": ("0e1d14c96905", "ed0d489d10d8"),
    "classify-stable": ("3d36bc50db30", "29ea2dc40172"),
    "classify-eval-file": ("ccee5a6b9200", "12ae202f51b4"),
    "spam": ("dbfc5ec59cee", "8cd57388c40e"),
    "spam-folder": ("a446e10ecea8", "0778d05416f3"),
    "futurex": ("b84e57e7692f", "76f1187ca0bf"),
    "futurex-mirrored": ("554a7377b7f6", "8ede344ceef6"),
    "words": ("f8ad2f702248", "cb637cf16cf2"),
    "reasoning": ("c7bfc2f2c093", "abc348c324b4"),
    "job": ("738f9fef7427", "a238829b1364"),
    "job-eval-file": ("152cdc4095a0", "0a1f58d6bcf1"),
}
# For cases whose hashes depend on the JPEG encoder: the id and file of each eval example.
RELEASED_FILES = {
    "photos": [
        "eval-photo-1/tiny 3.jpg green",
        "eval-photo-1/sharp 3.jpg green",
        "eval-photo-2/tiny 4.jpg blue",
        "eval-photo-2/sharp 4.jpg blue",
        "eval-photo-3/tiny 0.jpg red",
        "eval-photo-3/sharp 0.jpg red",
        "eval-photo-4/tiny 1.jpg red",
        "eval-photo-4/sharp 1.jpg red",
    ],
    "lights": [
        "deep/er/AAD_2000.png_0_0.jpeg  16000000000",
        "deep/er/AAH_2000.png_0_1.jpeg  64000000000",
        "deep/er/AAD_2000.png_0_1.jpeg  16000000000",
        "deep/er/AAH_2000.png_0_0.jpeg  64000000000",
    ],
}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    return write_cases(tmp_path_factory.mktemp("released"))


def reopened(name, arguments):
    game = open_game(name, {key: arguments[key] for key in arguments.keys() - {"stable_split"}})
    today = [[game.example(s, n) for n in range(game.size(s))] for s in ("train", "eval")]
    return game.task, released_split(game.task, *today, arguments, 3)


@pytest.mark.parametrize("case", RELEASED)
def test_the_split_is_as_the_release_made_it(case, cases):
    task, splits = reopened(*cases[case])
    restored = task.with_examples(*splits) if task else job_game(splits, Toolbox([]))
    assert (restored.data_hash()[:12], summary(splits)) == RELEASED[case]


@pytest.mark.parametrize("case", RELEASED_FILES)
def test_the_same_images_are_held_out(case, cases):
    _, (_, held_out) = reopened(*cases[case])
    assert [f"{e.id} {e.where[-5:]} {e.answer}" for e in held_out] == RELEASED_FILES[case]
