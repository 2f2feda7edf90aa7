"""Ids of data sets on the hub, and their configs. A folder in the hub's layout stands in for it."""

import pytest

from guessgym import InputError
from guessgym.data.hub import HubId, hub_rows, is_hub_id
from samples import write_jsonl

CARD = """---
configs:
- {config_name: czech, data_files: czech.jsonl}
- {config_name: belgian, data_files: belgian.jsonl}
---
"""


@pytest.fixture
def beers(tmp_path, monkeypatch):
    folder = tmp_path / "owner/beers"
    folder.mkdir(parents=True)
    (folder / "README.md").write_text(CARD)
    write_jsonl(folder / "czech.jsonl", [{"text": "Kozel"}])
    write_jsonl(folder / "belgian.jsonl", [{"text": "Duvel"}])
    monkeypatch.chdir(tmp_path)
    return "owner/beers"


@pytest.mark.parametrize("name", ["openai/gsm8k", "openai/gsm8k:main", "a/set-v1.5:en.2020"])
def test_an_id_is_told_from_a_path(name):
    assert is_hub_id(name)


@pytest.mark.parametrize(
    "name", ["rows.csv", "data/rows.csv", "a/b/c", "a/b:", "C:rows", "a/b:c/d"]
)
def test_a_path_is_no_id(name):
    assert not is_hub_id(name)


def test_the_config_follows_a_colon():
    assert HubId.parse("openai/gsm8k:main") == ("openai/gsm8k", "main")
    assert HubId.parse("openai/gsm8k") == ("openai/gsm8k", None)


def test_a_config_is_chosen_or_all_are_listed(beers):
    [row] = hub_rows(f"{beers}:belgian", "train", "its file")
    assert row.text("text") == "Duvel"
    listing = r"Name one, as in owner/beers:czech\. Its configs: czech, belgian"
    with pytest.raises(InputError, match=f"several configs. {listing}"):
        hub_rows(beers, "train", "its file")
    with pytest.raises(InputError, match=f"no config 'irish'. {listing}"):
        hub_rows(f"{beers}:irish", "train", "its file")
    with pytest.raises(InputError, match="Unknown split"):
        hub_rows(f"{beers}:czech", "test", "its file")
