"""An evaluation neither saves nor prints a key, and can be continued all the same."""

import json

import pytest

from guessgym import InputError
from guessgym.evaluation.saved import SavedEvaluation
from guessgym.registry import parse_task_arguments

KEY = "hunter2hunter2"


@pytest.mark.parametrize(
    "broken", [f'{{"api_key": "{KEY}",}}', f'{{"api_key": "{KEY}', f"{{'a': '{KEY}'}}", KEY]
)
def test_broken_json_is_located_and_not_quoted(broken):
    with pytest.raises(
        InputError, match=r"-a is not valid JSON\. It breaks at character \d"
    ) as told:
        parse_task_arguments(broken, "-a")
    assert KEY not in str(told.value)


def test_no_file_holds_a_key_and_the_same_command_continues(server, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    arguments = {"api_key": KEY, "service": {"login": {"password": KEY}}}
    flags = ["user_envs:NeedsAKey", "-a", arguments, "-m", "m", "-b", server.url, "-s", "--json"]
    printed = cli("eval", *flags, "-n", 2)[1:] + cli("eval", *flags, "-n", 3)[1:]
    assert len(server.requests) == 3 * 2  # No episode's two turns were played twice.
    [folder] = (tmp_path / "outputs/evals").iterdir()
    assert KEY not in "".join([*printed, *(file.read_text() for file in folder.iterdir())])


def test_an_evaluation_that_was_saved_with_its_key_continues(tmp_path):
    settings = {"model": "m", "task_arguments": {"api_key": KEY, "size": 1}}
    record = {"format_version": 3, "settings": settings}
    (tmp_path / "evaluation.json").write_text(json.dumps(record))
    assert KEY not in str(SavedEvaluation.begin(tmp_path, settings).settings)
    with pytest.raises(InputError, match="another task_arguments"):
        SavedEvaluation.begin(tmp_path, settings | {"task_arguments": {"api_key": KEY, "size": 2}})
