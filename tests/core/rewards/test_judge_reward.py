"""The ready-made reward `judge:FILE`, against a mock of the judge."""

import json

import pytest

from guessgym.errors import InputError
from job_play import job_with_answer, played
from loopback import failure, prompt_of


@pytest.fixture
def job(tmp_path, server):
    """The judge says whatever the reply says."""
    (tmp_path / "rubric.md").write_text("Be {polite}.", "utf-16")
    server.respond = lambda request: json.loads(prompt_of(request))["completion"][0]["content"]

    def opened(more="", **options):
        judge = {"judge_model": "wise", "judge_base_url": server.url} | options
        return job_with_answer(tmp_path, "Hello", f"judge:{tmp_path}/rubric.md{more}", **judge)

    return opened


def test_the_judge_sees_the_rubric_and_its_score_is_graded(job, server):
    fair, best, silent = played(job(), "Hm. <score>7</score>", "<score>10/10</score>", " ")
    assert (fair.reward, fair.metrics["graded"], fair.metrics["success"]) == (0.7, 1, 0)
    assert (best.reward, best.metrics["success"], silent.reward) == (1, 1, 0)
    request, _ = server.requests
    assert request["model"] == "wise" and "Be {polite}." in request["messages"][0]["content"]
    assert json.loads(prompt_of(request))["reference"] == "Hello"


def test_an_episode_that_the_judge_does_not_score_is_left_out_whatever_else_pays(job):
    with pytest.warns(UserWarning, match="Left out 2 episodes"):
        scored, *others = played(job(",exact"), "<score>5</score>", "Hello", "<score>11</score>")
    assert scored.reward == 0.5 and others == [None, None]


def test_a_judge_that_gives_no_score_at_all_stops_the_run(job, server):
    with pytest.raises(InputError, match="has given no score"):
        played(job(), "Hello")
    server.respond = lambda request: failure(401, "bad key")
    with pytest.raises(InputError, match="refused the key"):
        played(job(), "Hello")


@pytest.mark.parametrize("missing", ["judge_model", "judge_base_url"])
def test_there_is_no_default_judge(missing, job):
    with pytest.raises(InputError, match="needs --judge_model and --judge_base_url"):
        job(**{missing: None})
