"""The HTML report: what it says, how it draws scores, and how it looks in a browser."""

import html
import json
import re
import shutil
from dataclasses import replace

import pytest

from guessgym.calls import tool_call
from guessgym.rollouts import Rollout
from guessgym_train import train
from guessgym_train.runs.dashboards.charts import Chart, Series
from guessgym_train.runs.dashboards.replies import shown_episode
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.summary import scores
from loopback import completion
from pages import PHONE, fits_its_width
from samples import write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")

MARKUP = "</div><script>document.title='run'</script><img src=x onerror=alert(1)>{{ 7*7 }}"


def episode(answer, reply="", made=(), success=0.0, **metrics):
    message = {"role": "assistant", "content": reply}
    if made:
        message["tool_calls"] = [tool_call(1, 0, name, arguments) for name, arguments in made]
    transcript = [{"role": "user", "content": "Hello"}, message]
    metrics["success"] = success
    rollout = Rollout("1", "1", "all", "Hello", reply, reply, answer, 0.5, metrics, 0, transcript)
    return shown_episode(rollout, "success", mean_reward=0.5)


def differences(shown):
    sides = (shown.expected, shown.actual)
    return [[line.text.strip() for line in side if line.differs] for side in sides]


def test_only_the_argument_that_differs_is_marked_whatever_the_order():
    wanted = [{"name": "pay", "arguments": {"to": "Ann", "sum": 5}}, {"name": "balance"}]
    made = [("balance", {}), ("pay", {"sum": 50, "to": "Ann"})]
    shown = episode(json.dumps(wanted), made=made, calls=0.9)
    assert differences(shown) == [["sum=5"], ["sum=50"]]
    assert shown.transcript == [{"role": "user", "content": "Hello"}]


@pytest.mark.parametrize(
    ("shown", "marked"),
    [
        (episode('{"name": "A", "n": 1}', '{"n": 1, "name": "A", "z": 2}'), [[], ['"z": 2']]),
        (episode('{"n": 1}', '{"n": 1.0}', success=1.0), [[], []]),
        (episode("Sorry.", made=[("pay", "{")], calls=0.0), [["Sorry."], ["pay(", "{", ")"]]),
        (episode('[{"name": "pay"}]', "No.", calls=0.0), [["pay(", ")"], ["No."]]),
        (episode("[[1]]", "select 2"), [[], []]),
        (episode("{}", "[" * 100_000), [[], []]),
    ],
    ids=["extra field", "right", "broken call", "no call", "query", "endless JSON"],
)
def test_what_is_marked(shown, marked):
    assert differences(shown) == marked
    assert shown.expected and shown.actual


@pytest.mark.parametrize("values", [[0, 0], [-30, -20], [0.001, 0.002], [5, 1e9], [-1, 1]])
def test_a_chart_of_any_rewards_holds_them_and_is_mostly_used(values):
    chart = Chart("reward", [Series("run", "red", list(enumerate(values)))], is_share=False)
    heights = [chart.y(value) for value in [0, *values]]
    assert chart.top <= min(heights) and max(heights) <= chart.bottom
    if any(values):
        assert max(heights) - min(heights) > (chart.bottom - chart.top) / 2
    assert chart.x_ticks == [0, 1]


def open_report(browser, file, **options):
    page = browser.new_page(**options)
    page.goto(file.as_uri())
    return page


@pytest.mark.slow
def test_two_runs_are_overlaid_and_their_texts_stay_text(trained_run, tmp_path, cli, browser):
    other = RunFolder(shutil.copytree(trained_run, tmp_path / "<b>other"))
    rollouts = other.read_kept_stage()
    wrong = {**rollouts[0].metrics, "brand_exact_match": 0.0}
    rollouts[0] = replace(rollouts[0], text=MARKUP, reply=MARKUP, guess=MARKUP, metrics=wrong)
    other.write_stage(other.read("summary.json")["kept"], rollouts)
    assert cli("report", trained_run, other.path, "-o", tmp_path / "both.html")[0] == 0

    page = browser.new_page(viewport=PHONE)
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto((tmp_path / "both.html").as_uri())
    assert len(requested) == 1 and page.locator("script, img").count() == 0
    assert page.title() == "guessgym: beer, <b>other"
    assert page.locator("figure").first.locator("polyline").count() == 4

    section = page.locator("section").last
    shown = section.locator(".episode:visible")
    assert shown.count() == len(rollouts)
    section.get_by_label("Show only wrong replies").check()
    assert shown.count() == sum(each.metrics["brand_exact_match"] == 0 for each in rollouts)
    assert shown.first.locator(".actual .lines").inner_text() == MARKUP

    section.get_by_text("Each label's scores").click()
    assert fits_its_width(page)


@pytest.mark.slow
def test_every_row_and_column_is_explained_and_no_figure_breaks_on_a_phone(trained_run, browser):
    page = open_report(browser, trained_run / "report.html", viewport=PHONE)
    explained = ", ".join(page.locator(".terms dt").all_inner_texts()).split(", ")
    rows = page.locator(".stages tbody th").all_inner_texts()
    columns = page.locator(".stages td[data-title]").evaluate_all(
        "cells => cells.map(cell => cell.dataset.title)"
    )
    assert {"base", "chance", "after GRPO kept"} <= set(rows)
    assert {row.removesuffix(" kept") for row in rows} | set(columns) <= set(explained)

    verdict = page.locator(".verdict").inner_text()
    assert "brand_exact_match went from 0.000" in verdict
    assert "The best baseline is TF-IDF" in verdict
    assert "train_free" not in page.locator("body").inner_text()
    assert fits_its_width(page)
    heights = page.locator("td:not(.words)").evaluate_all("all => all.map(c => c.offsetHeight)")
    assert max(heights) < 40


@pytest.mark.slow
def test_a_graded_run_that_kept_an_earlier_stage_is_shown_as_such(
    trained_run, tmp_path, cli, browser
):
    run = RunFolder(shutil.copytree(trained_run, tmp_path / "run"))
    stages = run.read_stages()
    for stage, mean in {"base": -10, "warmup": 30, "grpo": 5}.items():
        stages[stage] = [
            replace(rollout, reward=mean + (-1) ** number, reply=f"said in {stage}")
            for number, rollout in enumerate(stages[stage])
        ]
        run.write_stage(stage, stages[stage])
    graded = scores(stages, {}, "warmup", "reward", has_labels=False)
    run.write("summary.json", run.read("summary.json") | graded)
    assert cli("report", run.path, "-o", tmp_path / "report.html")[0] == 0

    page = open_report(browser, tmp_path / "report.html")
    assert page.locator(".stages th:has(.kept)").inner_text() == "after warm-up kept"
    assert "GRPO lowered reward" in page.locator(".verdict").inner_text()
    assert 'The run kept "after warm-up"' in page.locator("body").inner_text()
    assert set(page.locator(".actual .lines").all_inner_texts()) == {"said in warmup"}
    assert set(page.locator(".episode header b").all_inner_texts()) == {"Below the mean"}
    assert page.locator("svg[aria-label=reward]").count() == 1

    frame = page.locator(".bar").first.bounding_box()
    base, warmup, grpo = (bar.bounding_box() for bar in page.locator(".bar .score").all())
    assert base["x"] + base["width"] == pytest.approx(warmup["x"], abs=0.1)
    assert warmup["width"] == pytest.approx(6 * grpo["width"], rel=0.01)
    assert frame["x"] <= base["x"] and warmup["x"] + warmup["width"] <= frame["x"] + frame["width"]


@pytest.mark.slow
def test_expected_and_actual_json_stand_side_by_side(server, tmp_path, cli, request):
    order = {"item": "a lamp with a very long name indeed", "count": 2}
    rows = write_jsonl(
        tmp_path / "rows.jsonl", [{"prompt": f"{n}", "answer": order} for n in (1, 2)]
    )
    server.respond = lambda request: json.dumps(order | {"count": 3})
    job = ["--dataset", rows, "--reward", "json"]
    assert cli("eval", *job, "-m", "m", "-b", server.url, "-o", tmp_path / "saved")[0] == 0
    assert cli("report", tmp_path / "saved", "-o", tmp_path / "report.html")[0] == 0

    browser = request.getfixturevalue("browser")  # Only now, as `eval` needs the event loop too.
    page = open_report(browser, tmp_path / "report.html", viewport=PHONE)
    expected, actual = page.locator(".episode").first.locator("mark").all()
    assert [expected.inner_text(), actual.inner_text()] == ['  "count": 2,', '  "count": 3,']
    assert expected.bounding_box()["y"] == actual.bounding_box()["y"]
    assert fits_its_width(page)


@pytest.mark.slow
def test_the_calls_of_a_real_job_are_compared(server, tmp_path, cli):
    def call(item):
        return [tool_call(1, 0, "price", {"item": item, "count": 2})]

    chat = [
        {"role": "user", "content": "Two of a?"},
        {"role": "assistant", "tool_calls": call("a")},
    ]
    rows = write_jsonl(tmp_path / "rows.jsonl", [{"messages": chat}])
    server.respond = lambda request: completion(None, "tool_calls", tool_calls=call("b"))
    other = write_jsonl(tmp_path / "other.jsonl", [{"prompt": "Hi", "answer": call("c")}])
    job = ["--dataset", other, "--eval_dataset", rows, "--reward", "calls"]
    job += ["--tools", "job_files:price"]
    assert cli("eval", *job, "-m", "m", "-b", server.url, "-o", tmp_path / "saved")[0] == 0
    assert cli("report", tmp_path / "saved", "-o", tmp_path / "report.html")[0] == 0
    page = (tmp_path / "report.html").read_text("utf-8")
    marked = [html.unescape(line) for line in re.findall("<mark>  (.*?)</mark>", page)]
    assert marked == ['item="a"', 'item="b"']


@pytest.mark.slow
def test_only_the_stages_that_ran_are_shown(quick, trained_run, tmp_path):
    settings = {"init_adapter": str(trained_run), "format_warmup_steps": 0, "max_steps": 0}
    train(quick(**settings, supervised_steps=1))
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "<th>first adapter" in page and "<th>supervised" in page
    assert "warm-up" not in page and "GRPO" not in page and "<polyline" not in page
    assert "not calibrated" in page


@pytest.mark.slow
def test_a_newer_run_format_is_refused_by_name(trained_run, tmp_path, cli):
    folder = shutil.copytree(trained_run, tmp_path / "run")
    (folder / "summary.json").write_text('{"format_version": 99}')
    assert "format version 99 needs a newer guessgym" in cli("report", folder)[2]
