"""Code in the docs runs, and their links lead somewhere."""

import json
import os
import re
import subprocess
import sys
import tomllib

import pytest

from guessgym_train import train
from guessgym_train.recipe import rules
from samples import BIN, ROOT

PAGES = [
    ROOT / "README.md",
    *sorted(ROOT.glob("docs/*.md")),
    *sorted(ROOT.glob("envs/*/README.md")),
]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    ("page", "printed"),
    [
        ("README.md", r"-?\d\.\d+ [\w ]+ \{'brand_exact_match_weighted': -?\d"),
        ("docs/environments.md", r"\[ ?-?\d\.\d* +-?\d\.\d* *\] \[[01]\. [01]\.\]"),
    ],
)
@pytest.mark.slow
def test_python_snippets_run(page, printed):
    [snippet] = [block for block in blocks(page, "python") if "print(" in block]
    assert re.match(printed, subprocess.check_output([sys.executable, "-c", snippet], text=True))


def test_the_one_file_game_can_be_won(tmp_path, cli, server):
    (tmp_path / "my_game.py").write_text(blocks("docs/games.md", "python")[-1])

    def remember(request):
        first, last = (request["messages"][n]["content"].lower() for n in (0, -1))
        return (
            re.search(rf"{last.split()[-1].strip('?')}: (\w+)", first)[1] if "?" in last else "ok"
        )

    server.respond = remember
    flags = ["-m", "m", "-b", server.url, "-n", 20, "--json"]
    report = json.loads(cli("eval", f"{tmp_path}/my_game.py:Game", *flags)[1])
    assert report["metrics"]["success"]["mean"] == 1
    assert report["baselines"]["chance"]["success"]["mean"] == pytest.approx(0.5, abs=0.15)


@pytest.mark.slow
def test_the_game_with_legal_moves_trains(quick, tmp_path):
    (tmp_path / "sticks.py").write_text(blocks("docs/games.md", "python")[0])
    summary = train(quick(env_id=f"{tmp_path}/sticks.py:Sticks", env_args=None))
    assert summary["config"]["objective"] == "credit"
    assert summary["stages"]["grpo"]["illegal_reply"] == 0


@pytest.mark.slow
def test_a_task_of_another_package_registers_audits_and_trains(tmp_path, tiny_model):
    (tmp_path / "sums.py").write_text("\n".join(blocks("docs/own-task.md", "python")))
    project = tomllib.loads(blocks("docs/own-task.md", "toml")[0])["project"]
    [(group, entries)] = project["entry-points"].items()
    metadata = tmp_path / "sums-1.dist-info"  # what pip would write
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: sums\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        f"[{group}]\n" + "".join(f"{k} = {v}\n" for k, v in entries.items())
    )

    def guessgym(*arguments):
        environment = {**os.environ, "PYTHONPATH": str(tmp_path)}
        return subprocess.check_output(
            [BIN / "guessgym", *arguments], env=environment, cwd=tmp_path, text=True
        )

    assert json.loads(guessgym("audit", "Sums-v0", "--json"))["policies"]["gold"][
        "reward"
    ] == pytest.approx(1.1)
    flags = [
        "--max_steps",
        "1",
        "--format_warmup_steps",
        "1",
        "--prompts_per_step",
        "2",
        "--report_to",
        "none",
    ]
    assert "after GRPO" in guessgym(
        "train", "--env", "Sums-v0", "--model_name_or_path", tiny_model, *flags
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.slow
def test_a_new_rule_is_one_file(quick, tmp_path, monkeypatch):
    (tmp_path / "best.py").write_text(blocks("docs/development.md", "python")[0])
    monkeypatch.setattr(rules, "__path__", [*rules.__path__, str(tmp_path)])
    assert train(quick(objective="best"))["config"]["objective"] == "best"
