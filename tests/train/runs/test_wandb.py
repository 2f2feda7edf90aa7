"""What W&B is sent, offline or through a stand-in on loopback, and the saved workspace."""

import json
import os
import re
import subprocess
import sys
import time

import pytest

import wandb_files
from guessgym.loader import open_game
from guessgym_train import train
from guessgym_train.runs.dashboards.privacy import without_texts
from guessgym_train.runs.dashboards.wandb_log import WandbLog
from guessgym_train.runs.folder import RunFolder
from samples import BIN, ROOT, write_jsonl
from wandb_files import log_of, run_in

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")


def logged_in_to(server):
    return os.environ | {"WANDB_BASE_URL": server.origin, "WANDB_API_KEY": "a" * 40}


def latest_values(folder):
    return {
        key: value for point in wandb_files.history(log_of(folder)) for key, value in point.items()
    }


@pytest.mark.slow
def test_the_workspace_plots_metrics_that_runs_log(trained_run, server, tmp_path):
    def graphql(request):
        view = {"id": "1", "name": "nw-abc-v", "updatedAt": "2026-01-01T00:00:00"}
        viewer = {"id": "1", "entity": "team", "username": "team", "teams": {"edges": []}}
        return 200, {"data": {"viewer": viewer, "upsertView": {"view": view, "inserted": True}}}, {}

    server.respond = graphql
    command = [BIN / "guessgym", "dashboard", "--entity", "team"]
    output = subprocess.check_output(
        command, env=logged_in_to(server), cwd=tmp_path, text=True, timeout=100
    )
    assert "/team/guessgym?nw=" in output
    [saved] = [request for request in server.requests if "upsertView" in request["query"]]
    spec = saved["variables"]["spec"]
    sections = json.loads(spec)["section"]["panelBankConfig"]["sections"]
    panels = [panel for section in sections for panel in section["panels"]]

    lines = [panel["config"] for panel in panels if panel["viewType"] == "Run History Line Plot"]
    logged = latest_values(trained_run).keys()
    assert {metric for line in lines for metric in line.get("metrics", [])} <= logged
    patterns = [line["metricRegex"] for line in lines if line.get("metricRegex")]
    matched = [{key for key in logged if re.search(pattern, key)} for pattern in patterns]
    assert all(matched) and "train/format_reward" not in matched[1]
    assert {"eval_low/brand_exact_match", "baseline/brand_exact_match/TF-IDF"} < matched[0]

    results = wandb_files.summary(log_of(trained_run))
    for key in ("result/final/reward", "result/grpo/brand_exact_match", "result/replies"):
        assert key in spec and any(name.startswith(key) for name in results)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:wandb_workspaces")
def test_the_dashboard_needs_a_login(cli):
    status, _, errors = cli("dashboard")
    assert status == 2 and "wandb login" in errors


@pytest.mark.slow
def test_seeds_share_a_group_and_log_their_arguments_and_kept_stage(quick, tmp_path):
    settings = {"report_to": "wandb", "project": "team/beer"}
    train(quick(seeds="1,2", max_steps=1, format_warmup_steps=0, **settings))
    runs = [run_in(tmp_path / f"run/seed-{seed}") for seed in (1, 2)]
    assert [run.display_name for run in runs] == ["run-seed-1", "run-seed-2"]
    assert {(run.entity, run.project, run.run_group) for run in runs} == {("team", "beer", "run")}

    folder = RunFolder(tmp_path / "run/seed-1")
    config = wandb_files.values(runs[0].config.update)
    assert config["env"]["brief_level_reward"] == 1.5
    assert config["data_hash"] == folder.read_run().data_hash

    summary = folder.read("summary.json")
    results = wandb_files.summary(log_of(folder.path))
    assert results["result/kept"] == summary["kept"]
    kept = summary["stages"][summary["kept"]]
    assert results["result/final/reward"] == pytest.approx(kept["reward"])
    assert "GRPO" in results["result/verdict"]
    assert "result/warmup/reward" not in results


@pytest.mark.slow
def test_no_text_label_or_prompt_reaches_wandb_unasked(quick, tmp_path, monkeypatch):
    labels = ["privatebilling", "privatedelivery"]
    rows = [{"text": f"privatetext {n} {n * 'a'}", "label": labels[n % 2]} for n in range(20)]
    arguments = {
        "data_path": write_jsonl(tmp_path / "rows.jsonl", rows),
        "instructions": "Is it privatebilling? See the privatenote.",
    }
    env_args = json.dumps(arguments)
    monkeypatch.setattr(sys, "argv", ["guessgym", "train", "--env_args", env_args])
    asked = {"report_to": "wandb", "wandb_log_adapter": True, "log_completions": True}
    with pytest.warns(UserWarning, match="no completions without --log_rows"):
        train(quick(env_id="Classify-v0", env_args=env_args, max_steps=1, **asked))

    log = log_of(tmp_path / "run")
    for file in [log, *log.parent.glob("files/**/*.*")]:
        assert not re.search(b"private(billing|delivery|text|note)", file.read_bytes()), file
    artifacts = [record.artifact for record in wandb_files.records(log)]
    [adapter] = [artifact for artifact in artifacts if artifact.type == "model"]
    assert {entry.path for entry in adapter.manifest.contents} == {
        "adapter_config.json",
        "adapter_model.safetensors",
    }
    assert "eval_recall/label 1" in latest_values(tmp_path / "run")
    assert not any(record.environment.args for record in wandb_files.records(log))


def test_arguments_that_may_hold_rows_become_hashes():
    harmless = {"size": 3, "path": "~/data/a.csv", "weights": [1, 0.5], "seed": None}
    private = {"positive": "spam", "labels": "ham,eggs", "rows": [{"text": "a"}], "ask": "Is it?"}
    sent = without_texts(harmless | private, labels=["spam"])
    assert {name: sent[name] for name in harmless} == harmless
    assert all(re.fullmatch("<withheld [0-9a-f]{8}>", sent[name]) for name in private)
    assert len({sent[name] for name in private}) == len(private)


@pytest.mark.slow
def test_an_api_model_is_logged_and_reported_beside_a_run(trained_run, server, tmp_path, cli):
    server.respond = lambda request: "<guess>Kozel</guess>"
    arguments = RunFolder(trained_run).read_run().task_arguments
    flags = ["-a", arguments, "-m", "big", "-b", server.url, "-o", tmp_path / "big", "--json"]
    flags += ["--report_to", "wandb", "--log_rows"]
    report = json.loads(cli("eval", "CzechBeer-v0", *flags)[1])
    count = report["rollouts"]
    assert report["usage"] == {"prompt_tokens": count, "completion_tokens": count}

    def keys_of_evaluations(values):
        return {key for key in values if key.startswith(("eval", "baseline", "replies"))}

    own = latest_values(tmp_path / "big")
    assert keys_of_evaluations(own) == keys_of_evaluations(latest_values(trained_run))
    assert (own["eval_recall/Kozel"], own["eval_recall/Zubr"]) == (1, 0)

    assert cli("report", trained_run, tmp_path / "big", "-o", tmp_path / "both.html")[0] == 0
    page = (tmp_path / "both.html").read_text("utf-8")
    assert "Side by side" in page and "big, step 60" in page and "other data" not in page


@pytest.mark.slow
def test_the_table_covers_every_label_and_level_with_wrong_replies_first(
    server, tmp_path, cli, monkeypatch
):
    monkeypatch.setattr("guessgym_train.runs.dashboards.wandb_media._TABLE_ROWS", 60)
    server.respond = lambda request: "<guess>Bernard</guess>"
    flags = ["-a", {"eval_size": 100}, "-m", "m", "-b", server.url, "-o", tmp_path]
    assert cli("eval", "CzechBeer-v0", *flags, "--report_to", "wandb", "--log_rows")[0] == 0
    table = json.loads(next(tmp_path.rglob("samples*.table.json")).read_text())
    rows = [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]
    assert len({(row["answer"], row["level"]) for row in rows}) == len(rows) == 60
    assert [row["brand_exact_match"] for row in rows] == [0] * 57 + [1] * 3


class StandIn:
    """As much of W&B as `wandb sync` needs. It writes a history's lines where it is told to."""

    def __init__(self):
        self.history = []
        self.summary = "{}"

    def __call__(self, request):
        files = request.get("files") or {}
        if "wandb-history.jsonl" in files:
            chunk = files["wandb-history.jsonl"]
            self.history[chunk["offset"] :] = chunk["content"]
        if "wandb-summary.json" in files:
            self.summary = files["wandb-summary.json"]["content"][-1]

        project = {"id": "1", "name": "guessgym", "entity": {"id": "1", "name": "team"}}
        bucket = {"id": "1", "name": "abc", "project": project}
        bucket["historyLineCount"] = len(self.history)
        stored = bucket | {
            "historyTail": json.dumps(self.history[-1:]),
            "summaryMetrics": self.summary,
            "wandbConfig": '{"t": {}}',
            "eventsLineCount": 0,
            "logLineCount": 0,
            "eventsTail": "[]",
            "config": "{}",
        }
        data = {
            "viewer": {"id": "1", "entity": "team", "username": "team"},
            "upsertBucket": {"bucket": bucket},
            "model": project | {"bucket": stored if self.history else None},
            "createRunFiles": {"files": [], "uploadHeaders": []},
        }
        return 200, {"data": data}, {}


@pytest.mark.slow
def test_syncing_a_resumed_offline_run_continues_its_steps(server, tmp_path):
    log = WandbLog(open_game(f"{ROOT}/tests/support/games.py:Echo", {}), log_rows=False)
    for steps in ([1, 2, 3], [4, 5]):
        with log.session(True, "abc", tmp_path, {"project": "team/guessgym"}):
            for step in steps:
                log.log({"step": step, "train/reward": 0.5})
        time.sleep(1 - time.time() % 1)  # W&B names its folders by the second.

    server.respond = StandIn()
    command = [BIN / "wandb", "sync", *sorted(tmp_path.glob("wandb/offline-run-*"))]
    subprocess.run(command, env=logged_in_to(server), cwd=tmp_path, check=True, timeout=60)
    points = [json.loads(line) for line in server.respond.history]
    assert [point["step"] for point in points] == [1, 2, 3, 4, 5]
    assert [point["_step"] for point in points] == [0, 1, 2, 3, 4]
