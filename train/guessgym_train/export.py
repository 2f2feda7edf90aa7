"""A run as a plain transformers model with a model card."""

from pathlib import Path

import torch
from huggingface_hub import ModelCardData

from guessgym.errors import InputError
from guessgym.evaluation.statistics import written
from guessgym.files import write_atomically
from guessgym_train.loading import adapter_base, load_for_inference
from guessgym_train.run_folder import STAGES, RunFolder


def export(adapter: str, out: Path, dtype: str) -> None:
    base, _ = adapter_base(adapter)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose another folder.")
    model, tokenizer = load_for_inference(adapter, torch.float32)
    model.to(getattr(torch, dtype)).save_pretrained(out)
    tokenizer.save_pretrained(out)
    write_atomically(out / "README.md", _model_card(Path(adapter), base, out.name))


def _model_card(adapter: Path, base: str, name: str) -> str:
    local = Path(base).is_absolute()
    metadata = ModelCardData(
        base_model=None if local else base, library_name="transformers", tags=["guessgym", "grpo"]
    )
    lines = [
        f"---\n{metadata.to_yaml()}\n---\n\n# {name}\n",
        f"`{Path(base).name if local else base}` with a guessgym LoRA adapter merged in. It loads "
        "with `AutoModelForCausalLM`; the base model's licence applies.\n",
    ]
    if (adapter / "summary.json").exists():
        summary = RunFolder(adapter).read("summary.json")
        metric = summary["success_metric"]
        lines += [
            f"It was trained on `{summary['env_id']}` alone, and expects that task's prompt. "
            f"Scores are on {summary['eval_examples']} held-out examples, decoded greedily.\n",
            f"| | `{metric}` [95% interval] |\n|---|---|",
            *(
                f"| {STAGES.get(stage, stage)} | {written(scores[metric])} |"
                for stage, scores in (summary["intervals"] | summary["baselines"]).items()
                if scores
            ),
        ]
    return "\n".join(lines) + "\n"
