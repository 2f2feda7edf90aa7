"""The ready-made reward `sql:FILE`."""

import json
import sqlite3
from contextlib import closing

import pytest

from guessgym.errors import InputError
from guessgym.jobs.game import open_job
from guessgym.types import Case
from job_play import job_with_answer, played, rewards_of

CHEAP = "SELECT name FROM item WHERE price < 5"
NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "


@pytest.fixture
def job(tmp_path):
    file = tmp_path / "my shop?.sqlite"
    with closing(sqlite3.connect(file)) as database:
        database.executescript(
            "CREATE TABLE item (name text,\n  price real);"
            "INSERT INTO item VALUES ('tea', 0.1), ('jam', 0.2), ('ham', 9), ('tea', 9);"
        )
    before = file.read_bytes()
    games = []

    def opened(answer):
        games.append(job_with_answer(tmp_path, answer, f"sql:{file}"))
        return games[-1]

    yield opened
    for game in games:
        game.close()
    assert file.read_bytes() == before
    assert {path.name for path in tmp_path.iterdir()} <= {file.name, "rows.jsonl"}


@pytest.mark.parametrize("answer", [CHEAP, [["jam"], ["tea"]]])
def test_the_right_rows_in_any_order_succeed_and_a_query_that_runs_earns_a_little(answer, job):
    game = job(answer)
    right = [f"{CHEAP};", f"-- cheap\n{CHEAP} ORDER BY 1", "select name from item where name>'i'"]
    rollouts = played(game, *right, "SELECT * FROM item", "SELECT nme FROM item", "")
    assert [rollout.reward for rollout in rollouts] == [1, 1, 1, 0.1, 0, 0]
    assert not any("graded" in rollout.metrics for rollout in rollouts)
    assert "CREATE TABLE item (name text, price real)" in rollouts[0].transcript[0]["content"]
    assert bool(game.labels) is (answer == CHEAP)  # rows are not a reply to imitate


def test_numbers_compare_as_numbers_and_an_answers_repeats_count(job):
    assert rewards_of(job([[0.3, 2.0]]), "SELECT 0.1 + 0.2, 2", "SELECT 0.3, '2'") == [1, 0.1]
    assert rewards_of(job([[9], [9]]), "SELECT price FROM item WHERE price = 9", "SELECT 9") == [
        1,
        0.1,
    ]


def test_nothing_but_one_select_is_run(job, tmp_path):
    replies = [
        "DELETE FROM item",
        "WITH old AS (SELECT 1) DELETE FROM item",
        f"{CHEAP}; DROP TABLE item",
        f"ATTACH '{tmp_path}/new.sqlite' AS new",
        f"VACUUM INTO '{tmp_path}/copy.sqlite'",
        "PRAGMA user_version = 1",
        f"EXPLAIN {CHEAP}",
        "SELECT '\0\ud800'",
    ]
    assert rewards_of(job(CHEAP), *replies, CHEAP) == [0] * len(replies) + [1]


@pytest.mark.slow
def test_a_query_past_a_limit_earns_nothing_and_spoils_no_other(job, monkeypatch):
    game = job(CHEAP)
    endless = f"{NUMBERS}SELECT max(i) FROM n"
    sorting = f"{NUMBERS}SELECT count(*) FROM (SELECT DISTINCT hex(zeroblob(50000)) || i FROM "
    sorting += "(SELECT i FROM n LIMIT 4000))"
    too_much = [endless, f"{NUMBERS}SELECT i FROM n", "SELECT zeroblob(1e9)", sorting]
    assert rewards_of(game, *too_much, CHEAP) == [0, 0, 0, 0, 1]
    with monkeypatch.context() as patch:
        patch.setattr("guessgym.rewards.sql.MAX_SECONDS", 0.01)
        assert rewards_of(game, endless) == [0]
    assert rewards_of(game, CHEAP) == [1]


@pytest.mark.parametrize(
    ("answer", "cause"),
    [("SELECT nme FROM item", "no such column: nme"), (["tea"], "list of rows"), (7, "SELECT")],
)
def test_an_answer_that_gives_no_rows_is_refused(answer, cause, job):
    with pytest.raises(InputError, match=rf"line \d: .*{cause}"):
        job(answer)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "no such file"), ("", "no tables"), ("a,b" * 99, "cannot read")]
)
def test_a_file_that_is_no_database_is_refused(content, cause, tmp_path):
    if content is not None:
        (tmp_path / "shop.db").write_text(content)
    with pytest.raises(InputError, match=cause):
        job_with_answer(tmp_path, CHEAP, f"sql:{tmp_path}/shop.db")


def test_every_demo_of_geoquery_earns_its_reward(real_data):
    folder = real_data / "geoquery"
    tables = [str(folder / name) for name in ("train.jsonl", "eval.jsonl")]
    game = open_job(tables[0], f"sql:{folder}/geography.sqlite", tables[1])
    positions = {example.text: position for position, example in enumerate(game.rows.train)}
    demos = [json.loads(line) for line in (folder / "demos.jsonl").read_text().splitlines()]
    for demo in demos:
        said = [{"role": "assistant", "content": demo["completion"]}]
        assert game.succeeds(Case("train", positions[demo["prompt"].strip()]), said)
    game.close()
    assert len(demos) == 48
