import json
import os
import re
import shutil
import subprocess
from dataclasses import replace

import pytest

import wandb_files
from guessgym_train import train
from guessgym_train.runs.folder import RunFolder
from samples import BIN

MARKUP = "</td><script>document.title='run'</script><img src=x onerror=alert(1)>{{ 7*7 }}"


def log_of(folder):
    [log] = folder.glob("wandb/offline-run-*/*.wandb")
    return log


def run_in(folder):
    return next(
        record.run for record in wandb_files.records(log_of(folder)) if record.HasField("run")
    )


def test_the_report_in_a_browser(trained_run, tmp_path, cli, browser):
    other = RunFolder(shutil.copytree(trained_run, tmp_path / "<b>other"))
    rollouts = other.read_stages()["grpo"]
    wrong = {**rollouts[0].metrics, "brand_exact_match": 0.0}
    rollouts[0] = replace(rollouts[0], text=MARKUP, reply=MARKUP, guess=MARKUP, metrics=wrong)
    other.write_stage("grpo", rollouts)
    assert cli("report", trained_run, other.path, "-o", tmp_path / "both.html")[0] == 0
    page = browser.new_page()
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    page.goto((tmp_path / "both.html").as_uri())
    assert len(requested) == 1 and page.locator("script, img").count() == 0
    assert page.title() == "guessgym: beer, <b>other"
    assert page.locator("figure").first.locator("polyline").count() == 4
    section = page.locator("section").last
    shown = section.locator(".replies tr[class]:visible")
    assert shown.count() == len(rollouts)
    section.get_by_label("Show only wrong replies").check()
    assert shown.count() == sum(r.metrics["brand_exact_match"] == 0 for r in rollouts)
    assert shown.first.locator("td").nth(2).inner_text() == MARKUP


def test_a_newer_run_format_is_refused_by_name(trained_run, tmp_path, cli):
    folder = shutil.copytree(trained_run, tmp_path / "run")
    (folder / "summary.json").write_text('{"format_version": 99}')
    assert "format version 99 needs a newer guessgym" in cli("report", folder)[2]


def test_the_workspace_plots_metrics_that_runs_log(trained_run, server, tmp_path):
    def graphql(request):
        view = {"id": "1", "name": "nw-abc-v", "updatedAt": "2026-01-01T00:00:00"}
        viewer = {"id": "1", "entity": "team", "username": "team", "teams": {"edges": []}}
        return 200, {"data": {"viewer": viewer, "upsertView": {"view": view, "inserted": True}}}, {}

    server.respond = graphql
    environment = {**os.environ, "WANDB_BASE_URL": server.origin, "WANDB_API_KEY": "a" * 40}
    command = [BIN / "guessgym", "dashboard", "--entity", "team"]
    output = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True, timeout=100)
    assert "/team/guessgym?nw=" in output
    [saved] = [request for request in server.requests if "upsertView" in request["query"]]
    sections = json.loads(saved["variables"]["spec"])["section"]["panelBankConfig"]["sections"]
    lines = [
        p["config"]
        for s in sections
        for p in s["panels"]
        if p["viewType"] == "Run History Line Plot"
    ]
    plotted = {metric for line in lines for metric in line.get("metrics", [])}
    logged = {key for point in wandb_files.history(log_of(trained_run)) for key in point}
    assert plotted <= logged
    patterns = [line["metricRegex"] for line in lines if line.get("metricRegex")]
    matched = [{key for key in logged if re.search(pattern, key)} for pattern in patterns]
    assert all(matched) and "train/format_reward" not in matched[1]
    assert {"eval_low/brand_exact_match", "baseline/brand_exact_match/TF-IDF"} < matched[0]


def test_the_dashboard_needs_a_login(cli):
    status, _, errors = cli("dashboard")
    assert status == 2 and "wandb login" in errors


def test_a_run_logs_its_envs_resolved_arguments_and_seeds_share_a_group(quick, tmp_path):
    train(quick(seeds="1,2", report_to="wandb", max_steps=1, format_warmup_steps=0))
    runs = [run_in(tmp_path / f"run/seed-{seed}") for seed in (1, 2)]
    assert [(r.run_group, r.display_name) for r in runs] == [
        ("run", f"run-seed-{n}") for n in (1, 2)
    ]
    config = wandb_files.values(runs[0].config.update)
    assert config["env"]["brief_level_reward"] == 1.5
    assert config["data_hash"] == RunFolder(tmp_path / "run/seed-1").read_run().data_hash


@pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
def test_an_api_model_is_logged_and_reported_beside_a_run(trained_run, server, tmp_path, cli):
    server.respond = lambda request: "<guess>Kozel</guess>"
    arguments = RunFolder(trained_run).read_run().task_arguments
    flags = ["-a", arguments, "-m", "big", "-b", server.url, "-o", tmp_path / "big", "--json"]
    report = json.loads(
        cli("eval", "CzechBeer-v0", *flags, "--report_to", "wandb", "--log_rows")[1]
    )
    count = report["rollouts"]
    assert report["usage"] == {"prompt_tokens": count, "completion_tokens": count}
    own, trained = (
        {
            key: value
            for point in wandb_files.history(log_of(folder))
            for key, value in point.items()
        }
        for folder in (tmp_path / "big", trained_run)
    )
    of_eval = ("eval", "baseline", "replies")
    assert {k for k in own if k.startswith(of_eval)} == {
        k for k in trained if k.startswith(of_eval)
    }
    assert (own["eval_recall/Kozel"], own["eval_recall/Zubr"]) == (1, 0)
    assert cli("report", trained_run, tmp_path / "big", "-o", tmp_path / "both.html")[0] == 0
    page = (tmp_path / "both.html").read_text()
    assert "Side by side" in page and "big eval" in page and "other data" not in page
    assert cli("report", tmp_path / "big", "-o", tmp_path / "alone.html")[0] == 0


def test_the_table_covers_every_label_and_level_with_wrong_replies_first(
    server, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr("guessgym_train.runs.dashboards.wandb_log._TABLE_ROWS", 60)
    server.respond = lambda request: "<guess>Bernard</guess>"
    flags = ["-a", {"eval_size": 100}, "-m", "m", "-b", server.url, "-o", tmp_path]
    assert cli("eval", "CzechBeer-v0", *flags, "--report_to", "wandb", "--log_rows")[0] == 0
    table = json.loads(next(tmp_path.rglob("samples*.table.json")).read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert len({(row["answer"], row["level"]) for row in rows}) == len(rows) == 60
    assert [row["brand_exact_match"] for row in rows] == [0] * 57 + [1] * 3


@pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
def test_the_report_shows_only_what_ran_and_fits_a_phone(quick, trained_run, tmp_path, browser):
    settings = {"init_adapter": str(trained_run), "format_warmup_steps": 0, "max_steps": 0}
    train(quick(**settings, supervised_steps=1, report_to="wandb", project="team/beer"))
    assert (run_in(tmp_path / "run").entity, run_in(tmp_path / "run").project) == ("team", "beer")
    page = browser.new_page(viewport={"width": 390, "height": 800})
    page.goto((tmp_path / "run/report.html").as_uri())
    assert page.locator(".stages tr th:first-child").all_inner_texts()[1:3] == [
        "first adapter",
        "supervised",
    ]
    assert page.locator("polyline").count() == 0 and "not clear that" in page.content()
    page.goto((trained_run / "report.html").as_uri())
    assert "brand_exact_match went from 0.000" in page.content()
    for part in (".bar", ".replies td[title=reply]"):
        box = page.locator(part).first.bounding_box()
        assert box["x"] + box["width"] <= 390
