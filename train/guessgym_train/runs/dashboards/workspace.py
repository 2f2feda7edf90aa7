"""A saved W&B workspace laid out for guessgym runs."""

from collections.abc import Sequence

import wandb
import wandb_workspaces.reports.v2 as panels
import wandb_workspaces.workspaces as workspaces

from guessgym.adapters.tasks import NAMES_A_LABEL
from guessgym.errors import InputError
from guessgym.registry import find_task, task_class
from guessgym_train.runs.dashboards.wandb_log import is_logged_in


def save_workspace(entity: str | None, project: str, task_id: str) -> str:
    """Save the workspace and return its address."""
    task = task_class(task_id) if find_task(task_id) else None
    if not is_logged_in():
        raise InputError("No W&B login. Run `wandb login` or set WANDB_API_KEY.")
    success, form = (task.success_metric, task.format_metric) if task else ("success", "turns")
    sections = {
        # Only free decoding: among candidates, a reply is well formed by construction.
        "Learning": [
            _matching(name, f"(eval(_low|_high)?|validation|train_free)/{name}$|baseline/{name}/")
            for name in (success, form, "reward")
        ],
        "Levels": [
            _matching(f"{name} by level", f"eval_by_level(_low|_high)?/{name}/")
            for name in (success, form)
        ],
        "Labels": [_matching("recall", "eval_recall/")],
        "Replies": [
            panels.WeavePanelSummaryTable(table_name="replies/samples"),
            panels.CustomChart.from_table(
                table_name="replies/confusion_matrix_table",
                chart_fields={name: name for name in ("Actual", "Predicted", "nPredictions")},
                chart_strings={"title": "Held-out answers and guesses"},
            ),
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
        "Result": [
            panels.BarPlot(
                title=success,
                metrics=[
                    f"result/{name}/{success}" for name in ("chance", "base", "warmup", "final")
                ],
            )
        ],
    }
    sections["Replies"][1].chart_name = "wandb/confusion_matrix/v1"
    try:
        if not (entity := entity or wandb.Api().default_entity):
            raise InputError("Your W&B account has no default entity. Pass --entity.")
        workspace = workspaces.Workspace(
            entity=entity,
            project=project,
            name=f"guessgym: {task_id}",
            settings=workspaces.WorkspaceSettings(x_axis="step"),
            sections=[
                workspaces.Section(name=name, panels=content, is_open=True)
                for name, content in sections.items()
            ],
        )
        return str(workspace.save().url)
    except InputError:
        raise
    except Exception as error:  # W&B's errors have no common base
        raise InputError(f"W&B did not save the workspace for {project!r}: {error}") from None


def _lines(title: str, metrics: Sequence[str]) -> object:
    return panels.LinePlot(title=title, x="step", y=list(metrics))


def _matching(title: str, keys: str) -> object:
    return panels.LinePlot(title=title, x="step", metric_regex=f"^({keys})")
