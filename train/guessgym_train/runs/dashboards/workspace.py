"""A saved W&B workspace that is laid out for guessgym's runs."""

from collections.abc import Sequence

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from guessgym.adapters.tasks import NAMES_A_LABEL
from guessgym.errors import InputError
from guessgym.jobs.game import JOB
from guessgym.registry import find_task, task_class
from guessgym_train.runs.dashboards.wandb_log import is_logged_in
from guessgym_train.runs.folder import STAGES


def save_workspace(entity: str | None, project: str, env_id: str) -> str:
    """Save the workspace for runs on an environment, and return its address."""
    sections = _sections(*_success_and_format(env_id))
    if not is_logged_in():
        raise InputError("No W&B login. Run `wandb login` or set WANDB_API_KEY.")
    try:
        entity = entity or wandb.Api().default_entity
        if not entity:
            raise InputError("Your W&B account has no default entity. Pass --entity.")
        workspace = workspaces.Workspace(
            entity=entity,
            project=project,
            name=f"guessgym: {env_id}",
            settings=workspaces.WorkspaceSettings(x_axis="step"),
            sections=sections,
        )
        return str(workspace.save().url)
    except InputError:
        raise
    except Exception as error:  # W&B's errors have no common base.
        raise InputError(f"W&B did not save the workspace for {project!r}: {error}") from None


def _success_and_format(env_id: str) -> tuple[str, str]:
    """Return the names of the env's metrics. A game has no format, so its turns are shown."""
    if find_task(env_id):
        task = task_class(env_id)
        return task.success_metric, task.format_metric or "turns"
    if env_id == JOB:
        return "success", "format_reward"
    return "success", "turns"


def _sections(success: str, form: str) -> list[workspaces.Section]:
    """Return the sections. Each shows the reward too, since a graded one has no success."""
    sections = {
        "Learning": [_learning_curve(metric) for metric in (success, form, "reward")],
        "Result (final is the adapter that was kept)": [_bars(success), _bars("reward")],
        "Levels": [
            _matching(f"{metric} by level", f"eval_by_level(_low|_high)?/{metric}/")
            for metric in (success, form, "reward")
        ],
        "Labels (numbered, unless the run had --log_rows)": [
            _matching("recall", "eval_recall/"),
            _confusion_matrix(),
        ],
        "Replies of the kept adapter (only with --log_rows)": [
            panels.WeavePanelSummaryTable(table_name="result/replies")
        ],
        "Health": [
            _lines("as sampled in training", [f"train/{success}", "train/reward"]),
            _matching("as sampled, by level", f"train_by_level/{success}/"),
            _lines("distinct answers", ["train/distinct_answers", "eval/distinct_answers"]),
            _lines("free decoding", [f"train_free/{form}", f"train_free/{NAMES_A_LABEL}"]),
            _lines(NAMES_A_LABEL, [f"eval/{NAMES_A_LABEL}"]),
            _lines("replies cut off", ["train/cut_off"]),
            _lines("groups with no advantage", ["train/groups_without_advantage"]),
            _lines("seconds a step", ["optimizer/seconds_per_step"]),
        ],
    }
    return [
        workspaces.Section(name=name, panels=content, is_open=True)
        for name, content in sections.items()
    ]


def _learning_curve(metric: str) -> panels.LinePlot:
    """Plot only free decoding, since a reply that is sampled among labels is always well formed."""
    splits = "eval|eval_low|eval_high|validation|train_free"
    return _matching(metric, f"({splits})/{metric}$|baseline/{metric}/")


def _bars(metric: str) -> panels.BarPlot:
    names = ["chance", *STAGES, "final"]
    return panels.BarPlot(title=metric, metrics=[f"result/{name}/{metric}" for name in names])


def _confusion_matrix() -> panels.CustomChart:
    chart = panels.CustomChart.from_table(
        table_name="replies/confusion_matrix_table",
        chart_fields={name: name for name in ("Actual", "Predicted", "nPredictions")},
        chart_strings={"title": "Held-out answers and guesses, at the last evaluation"},
    )
    chart.chart_name = "wandb/confusion_matrix/v1"
    return chart


def _lines(title: str, metrics: Sequence[str]) -> panels.LinePlot:
    return panels.LinePlot(title=title, x="step", y=list(metrics))


def _matching(title: str, pattern: str) -> panels.LinePlot:
    return panels.LinePlot(title=title, x="step", metric_regex=f"^({pattern})")
