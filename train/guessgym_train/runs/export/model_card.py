"""The README.md of an export. It has scores, and no text of any row."""

from pathlib import Path

from huggingface_hub import ModelCardData

from guessgym.evaluation.statistics import written
from guessgym_train.runs.folder import RunFolder
from guessgym_train.runs.summary import Summary, row_titles


def model_card(adapter: str, base: str, name: str, with_prompt: bool) -> str:
    """Return the card in the Hub's form. A local base is named without its path."""
    is_local = Path(base).is_absolute()
    base_name = Path(base).name if is_local else base
    metadata = ModelCardData(
        base_model=None if is_local else base,
        library_name="transformers",
        tags=["guessgym", "grpo"],
    )
    paragraphs = [
        f"---\n{metadata.to_yaml()}\n---",
        f"# {name}",
        f"`{base_name}` with a guessgym LoRA adapter merged in. It loads with transformers; the "
        "base model's licence applies.",
    ]
    folder = RunFolder(adapter)
    if folder.has("summary.json"):  # A checkpoint has no scores of its own.
        summary = folder.read("summary.json")
        paragraphs += [_about_training(summary, with_prompt), _table_of_scores(summary)]
    return "\n\n".join(paragraphs) + "\n"


def _about_training(summary: Summary, with_prompt: bool) -> str:
    takes = "a bare text, as its chat template adds" if with_prompt else "a chat with"
    return (
        f"It was trained on `{Path(summary['env_id']).name}`, and takes {takes} that task's "
        f"prompt. Scores are on {summary['eval_examples']} held-out examples, decoded greedily."
    )


def _table_of_scores(summary: Summary) -> str:
    """Return a row for each stage and baseline. The export is of the stage that the run kept."""
    metric = summary["success_metric"]
    titles = row_titles(summary)
    kept = summary["kept"]
    titles[kept] = f"**{titles.get(kept, kept)} (this model)**"

    rows = [f"| | `{metric}` [95% interval] |", "|---|---|"]
    for name, intervals in (summary["intervals"] | summary["baselines"]).items():
        if intervals and name in titles:
            rows.append(f"| {titles[name]} | {written(intervals[metric])} |")
    return "\n".join(rows)
