"""Commands say when they do less than was asked, and a stored run keeps its split."""

import json
import shutil

import pytest

from czech_beer_brand_name import CzechBeer
from guessgym.loader import open_game
from guessgym_train.recipe.preparation import make_game
from guessgym_train.recipe.settings import resolve
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.record import reopen
from samples import ROOT, beer_rows, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")


@pytest.mark.parametrize(("count", "warned"), [(40, False), (50, True)])
def test_eval_says_what_to_raise_for_more_examples(count, warned, server, cli):
    flags = ["-m", "m", "-b", server.url, "-n", count, "-a", {"num_examples": 200}]
    said = cli("eval", "word_count", *flags)[2]
    assert ("eval has 40 examples. For more, raise num_examples" in said) == warned


@pytest.mark.parametrize(
    ("given", "noted"),
    [
        ({}, False),
        ({"max_completion_length": 64}, True),
        ({"max_completion_length": 64, "sample_candidates": False}, False),
    ],
)
def test_room_for_reasoning_names_sample_candidates(given, noted, quick, capsys):
    config = quick(**given)
    resolve(config, make_game(config))
    assert ("--sample_candidates false" in capsys.readouterr().err) == noted


@pytest.mark.parametrize("release", ["683ca8f", "8d63f24"])
def test_a_released_run_that_was_given_eval_size_40_keeps_its_half(release, tmp_path):
    file = shutil.copy(
        ROOT / "tests/released" / release / "finished/run.json", tmp_path / "run.json"
    )
    run, rows = json.loads(file.read_bytes()), write_jsonl(tmp_path / "a.jsonl", beer_rows(20))
    run |= {"task_arguments": {"dataset_path": rows, "eval_size": 40}, "paths": {}}
    file.write_text(json.dumps(run))
    game = reopen(RunFolder(file.parent).read_run())
    assert game.data_hash() == CzechBeer(dataset_path=rows, eval_size=30).data_hash()


def test_reasoning_gym_takes_a_system_prompt():
    game = open_game("reasoning-gym/chain_sum", {"size": 10, "system_prompt": "Be."})
    assert game.prompt_for("?")[0] == {"role": "system", "content": "Be."}
