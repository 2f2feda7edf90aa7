"""The beer task's rows, rewards and masking."""

from collections import Counter

import gymnasium
import pytest

from czech_beer_brand_name import CzechBeer
from czech_beer_brand_name.mentions import mask
from czech_beer_brand_name.task import STARTER_SET
from guessgym import DataWarning, InputError
from guessgym.registry import load_task
from samples import beer_rows, read_jsonl, write_jsonl

LEVELS = "detailed,short,brief,minimal"


def test_each_id_brings_its_own_defaults():
    def rewards(task):
        return [task.score(e, task.gold_reply(e)).reward for e in task.examples("eval")[:4]]

    registered = gymnasium.make("guessgym:CzechBeer-v0", description_levels=LEVELS).unwrapped.task
    assert rewards(registered) == pytest.approx([1.05, 1.3, 1.55, 2.05])
    assert rewards(load_task("czech-beer-brand-name", {"description_levels": LEVELS})) == [1] * 4


def test_starter_set_is_complete_and_marked():
    rows = read_jsonl(STARTER_SET)
    assert list(Counter(row["brand"] for row in rows).values()) == [20] * 20
    for row in rows:
        lengths = [
            len(row[f"description{s}"].split()) for s in ("", "_short", "_brief", "_minimal")
        ]
        assert lengths == sorted(set(lengths), reverse=True)
        assert row["label_method"] == "model-labelled" and row["aliases"]
        assert row["source"].startswith(("photo: ", "general knowledge"))


def test_training_holds_out_five_a_brand_including_the_default_eval_split():
    held_out = CzechBeer(**CzechBeer.training_defaults({})).examples("eval")
    assert set(Counter(e.answer for e in held_out if e.level == "brief").values()) == {5}
    assert set(CzechBeer().examples("eval")) < set(held_out)


def test_aliases_from_any_row_and_merged_spellings(tmp_path):
    rows = beer_rows()
    rows[0] |= {"brand": "KOZEL", "aliases": "Velkopopovický, Goat"}
    task = CzechBeer(
        dataset_path=write_jsonl(tmp_path / "a.jsonl", rows), eval_size=3, answer_tag="b"
    )
    assert task.candidates == ["Kozel", "Krušovice", "Zubr"]
    kozel = next(e for e in task.examples("eval") if e.answer == "Kozel")
    replies = ["<b>velkopopovicky</b>", "<b>Kozel or Zubr</b>", "<guess>Kozel</guess>"]
    assert [task.score(kozel, reply).reward for reply in replies] == [1, -0.1, -0.1]


def test_an_alias_of_two_brands_names_both(tmp_path):
    rows = beer_rows(1)
    rows[1]["aliases"] = ["pivovar kozel"]
    with pytest.raises(InputError, match=r"line 2.*'Kozel' and 'Zubr'"):
        CzechBeer(dataset_path=write_jsonl(tmp_path / "a.jsonl", rows))


def test_a_small_file_keeps_every_brand_in_train(tmp_path):
    with pytest.warns(DataWarning, match="eval_size reduced from 40 to 3"):
        task = CzechBeer(dataset_path=write_jsonl(tmp_path / "a.jsonl", beer_rows(2)))
    assert len({example.answer for example in task.examples("train")}) == 3


def test_a_missing_level_gives_no_example_and_one_warning(tmp_path):
    rows = beer_rows(2)
    del rows[0]["description_brief"], rows[1]["description_brief"]
    other = [
        {
            "brand": "Holba",
            "description": "a hill",
            "description_short": "hill",
            "description_brief": "up",
        }
    ]
    with pytest.warns(DataWarning, match="2 lack brief") as caught:
        task = CzechBeer(
            dataset_path=write_jsonl(tmp_path / "a.jsonl", rows),
            eval_dataset_path=write_jsonl(tmp_path / "b.jsonl", other),
        )
    assert len(caught) == 1 and len(task.examples("train")) == 16
    assert "Holba" in task.messages(task.examples("train")[0])[0]["content"]


def test_candidates_can_be_left_out():
    assert "Kozel" not in gymnasium.make("CzechBeer-v0", include_candidates=False).reset(seed=0)[0]


@pytest.mark.parametrize(
    ("names", "text", "masked"),
    [
        (["Kozel"], "KOZEL, Kozla, kozlem and Kozel's", "[brand], [brand], [brand] and [brand]'s"),
        (["Krušovice"], "z Krušovic, KRUSOVICE, krušovické", "z [brand], [brand], [brand]"),
        (["Krušovice"], "Krus\u030covice!", "[brand]!"),
        (
            ["Černá Hora", "Kozel", "Pilsner Urquell"],
            "Černé Hory, Kozel™, urquell, hora",
            "[brand], [brand]™, [brand], hora",
        ),
        (["Svijany"], "Svijanský ležák ze Svijan", "[brand] ležák ze [brand]"),
        (
            ["Pilsner Urquell"],
            "PilsnerUrquell, Urquell, a Pilsner glass",
            "[brand], [brand], a Pilsner glass",
        ),
        (["Budvar", "Bud"], "a budding Bud on a budget", "a budding [brand] on a budget"),
        (["Primátor", "Platan", "Holba"], "a primary plate holds", "a primary plate holds"),
        (["Starobrno", "Zubr"], "a star, Zubr12", "a star, [brand]12"),
        (["Holba", "Zubr"], '"Hoba", ZBUR and "Horse"', '"[brand]", [brand] and "Horse"'),
        (["Svijany"], "Švjány.", "[brand]."),
        (["Bernard", "Samson"], "Beard and salmon, BEER", "Beard and salmon, BEER"),
    ],
)
def test_masking(names, text, masked):
    assert mask(text, names) == (masked, masked.count("[brand]"))
