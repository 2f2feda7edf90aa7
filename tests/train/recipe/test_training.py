import json
import shutil

import gymnasium
import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

import wandb_files
from guessgym import DataWarning
from guessgym.jobs.game import tools_named
from guessgym.loader import open_game
from guessgym.rollouts import Rollout
from guessgym_train import train
from guessgym_train.models import loading
from guessgym_train.recipe.muon import Muon
from guessgym_train.recipe.watching.health import HealthCheck
from guessgym_train.runs.folder import RunFolder
from guessgym_train.settings.flags import parse_flags
from recipe_parts import episode_trainer, gradient, next_batch, plan_of
from samples import ROOT, VERIFIERS_IDS, beer_rows, messages_at, write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")


def adapter_weights(folder):
    from safetensors.torch import load_file

    return load_file(f"{folder}/adapter_model.safetensors")


def test_the_warm_up_teaches_format_and_grpo_teaches_the_task(trained_run):
    summary = json.loads((trained_run / "summary.json").read_text())
    base, warmup, grpo = (summary["stages"][stage] for stage in ("base", "warmup", "grpo"))
    assert (
        base["format_reward"] == 0 and warmup["format_reward"] > 0.8 and grpo["format_reward"] == 1
    )
    assert warmup["brand_exact_match"] < 0.6 and grpo["brand_exact_match"] > 0.8
    assert min(summary[key] for key in ("seconds", "seconds_per_step", "peak_memory_mb")) > 0
    assert summary["versions"]["trl"] and summary["config"]["max_steps"] == 60
    assert summary["baselines"]["chance"]["brand_exact_match"]["mean"] == pytest.approx(1 / 3)


def test_the_best_adapter_is_chosen_on_validation(trained_run, cli):
    folder = RunFolder(trained_run)
    key = "validation/brand_exact_match"
    best = max(
        (p for p in folder.read("history.json")["history"] if key in p), key=lambda p: p[key]
    )
    assert folder.read("summary.json")["best"] == {"step": best["step"], "validation": best[key]}
    report = json.loads(cli("eval", "-m", trained_run / "best", "--json")[1])
    assert report["metrics"]["reward"]["mean"] == pytest.approx(best["eval/reward"])
    kept, last = adapter_weights(trained_run / "best"), adapter_weights(trained_run)
    assert all(kept[name].equal(last[name]) for name in last) == (best["step"] == 60)


def test_wandb_holds_every_point_on_one_axis(trained_run):
    [log] = trained_run.glob("wandb/offline-run-*/*.wandb")
    points = wandb_files.history(log)
    assert [p["step"] for p in points if "train/brand_exact_match" in p] == list(range(1, 61))
    evaluations = [p for p in points if "eval/reward" in p]
    assert [p["step"] for p in evaluations] == [-40, 0, 20, 40, 60]
    final = RunFolder(trained_run).read("summary.json")
    assert evaluations[-1]["eval/brand_exact_match"] == final["stages"]["grpo"]["brand_exact_match"]
    assert evaluations[-1]["eval_by_level/format_reward/brief"] == 1
    keys = {key.partition(".")[0] for point in points for key in point}
    assert {
        "train_by_level/reward/short",
        "train/distinct_answers",
        "train_free/format_reward",
        "eval/names_a_label",
        "replies/samples",
        "replies/confusion_matrix_table",
    } <= keys
    assert any(record.artifact.type == "model" for record in wandb_files.records(log))


@pytest.mark.slow
def test_plain_peft_and_the_export_give_the_runs_own_replies(
    trained_run, task_arguments, tmp_path, cli
):
    assert cli("export", trained_run, tmp_path / "merged")[0] == 0
    assert "after GRPO" in (tmp_path / "merged/README.md").read_text()
    assert cli("export", trained_run, tmp_path / "merged")[0] == 2
    env = gymnasium.make("CzechBeer-v0", **task_arguments["CzechBeer-v0"])
    rollouts = RunFolder(trained_run).read_stages()["grpo"]
    for kind, folder in (
        (AutoPeftModelForCausalLM, trained_run),
        (AutoModelForCausalLM, tmp_path / "merged"),
    ):
        model, tokenizer = kind.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
        for index in range(0, len(rollouts), 3):
            inputs = tokenizer.apply_chat_template(
                messages_at(env, "eval", index), add_generation_prompt=True, return_tensors="pt"
            )
            reply = model.generate(**inputs, max_new_tokens=20)[0, inputs["input_ids"].shape[1] :]
            assert tokenizer.decode(reply, skip_special_tokens=True) == rollouts[index].reply


def test_guess_needs_only_the_run_folder(trained_run, tmp_path, cli):
    shutil.copytree(trained_run, tmp_path / "moved")
    right = next(r for r in RunFolder(trained_run).read_stages()["grpo"] if r.guess == r.answer)
    guesses = json.loads(cli("guess", "--adapter", tmp_path / "moved", right.text, "--json")[1])[
        "guesses"
    ]
    assert guesses[0]["answer"] == right.answer
    assert sum(guess["probability"] for guess in guesses) == pytest.approx(1)


@pytest.mark.slow
def test_the_warm_up_does_not_depend_on_the_labels(quick, tmp_path):
    rows = beer_rows()
    held_out = write_jsonl(tmp_path / "eval.jsonl", rows[:1])
    relabelled = [
        {**row, "brand": other["brand"], "aliases": []}
        for row, other in zip(rows, rows[7:] + rows[:7], strict=True)
    ]
    for name, data in (("a", rows), ("b", relabelled)):
        arguments = {
            "dataset_path": write_jsonl(tmp_path / f"{name}.jsonl", data),
            "eval_dataset_path": held_out,
        }
        train(quick(name, env_args=json.dumps(arguments), max_steps=0, format_warmup_steps=4))
    torch.testing.assert_close(
        adapter_weights(tmp_path / "a"), adapter_weights(tmp_path / "b"), rtol=0, atol=0
    )


@pytest.mark.parametrize("objective", ["likelihood", "advantage"])
def test_raising_a_multiplier_raises_its_share_of_the_update(quick, task_arguments, objective):
    def gradient_norms(multiplier):
        env = gymnasium.make(
            "CzechBeer-v0", **task_arguments["CzechBeer-v0"], brief_level_reward=multiplier
        )
        trainer = episode_trainer(quick(objective=objective, dtype="float32"), env, [0, 1, 2])
        batch, norms = next_batch(trainer), {}
        for level in ("detailed", "brief"):
            own = torch.tensor([rollout.level == level for rollout in trainer.rollouts])
            alone = {**batch, "advantages": batch["advantages"] * own[:, None]}
            norms[level] = (
                gradient(trainer, trainer.compute_loss(trainer.model, alone)).norm().item()
            )
        return norms

    ratio = 5.1 / 1.1 if objective == "advantage" else 5.05 / 1.05  # with penalty, or format
    low, high = gradient_norms(1.0), gradient_norms(5.0)
    assert high["detailed"] == pytest.approx(low["detailed"]) and low["detailed"] > 0
    assert high["brief"] / low["brief"] == pytest.approx(ratio, rel=1e-3)


def test_a_numeric_task_samples_its_grid_and_explores_to_the_reward(quick):
    env = gymnasium.make("WordCount-v0", min_words=5, max_words=12)
    trainer = episode_trainer(quick(), env, [0, 1, 2])
    batch = next_batch(trainer)
    assert {rollout.guess for rollout in trainer.rollouts} <= {str(n) for n in range(5, 13)}
    best = batch["advantages"][:, 0].view(3, 16).argmax(dim=1) + torch.arange(0, 48, 16)
    task = env.unwrapped.task
    assert [trainer.policy.codec.text(batch["turns"][row][0][1]) for row in best] == [
        task.gold_reply(example) for example in task.examples("train")[:3]
    ]


@pytest.mark.slow
def test_a_wrapped_env_decides_what_is_learned(quick, task_arguments, trained_run):
    class PaysForZubr(gymnasium.Wrapper):
        def step(self, action):
            observation, _, *flags, info = super().step(action)
            return observation, float(info["guess"] == "Zubr"), *flags, info

    env = PaysForZubr(gymnasium.make("CzechBeer-v0", **task_arguments["CzechBeer-v0"]))
    config = quick(
        init_adapter=str(trained_run), format_warmup_steps=0, max_steps=30, max_eval_examples=-1
    )
    stages = train(config.changed(learning_rate=0.01, word_dropout=0), env=env)["stages"]
    assert stages["base"]["brand_exact_match"] > 0.8
    assert stages["base"]["reward"] < 0.5 and stages["grpo"]["reward"] > 0.9


@pytest.mark.slow
def test_supervised_steps_are_their_own_stage(quick):
    summary = train(
        quick(
            supervised_steps=80,
            max_steps=0,
            format_warmup_steps=0,
            learning_rate=0.01,
            max_eval_examples=-1,
        )
    )
    assert (
        "grpo" not in summary["stages"]
        and summary["stages"]["supervised"]["brand_exact_match"] > 0.7
    )


@pytest.mark.slow
def test_the_seed_decides_the_run_and_not_the_split(quick, tmp_path):
    hashes = {
        train(quick(name, seed=seed))["data_hash"] for name, seed in (("a", 1), ("b", 1), ("c", 2))
    }
    a, b, c = (adapter_weights(tmp_path / name) for name in "abc")
    assert len(hashes) == 1 and all(a[k].equal(b[k]) and not a[k].equal(c[k]) for k in a)


@pytest.mark.parametrize("task", [*VERIFIERS_IDS, "czech-beer-brand-name"])
@pytest.mark.slow
def test_every_task_trains(task, tmp_path, tiny_model, task_arguments, cli):
    arguments = task_arguments.get(task, task_arguments["CzechBeer-v0"])
    flags = [
        "--max_steps",
        2,
        "--format_warmup_steps",
        2,
        "--prompts_per_step",
        2,
        "--num_generations",
        4,
        "--report_to",
        "none",
    ]
    status, output, _ = cli(
        "train",
        "--env",
        task,
        "--env_args",
        arguments,
        "--model_name_or_path",
        tiny_model,
        "--output_dir",
        tmp_path,
        *flags,
    )
    assert status == 0 and "after GRPO" in output and "chance" in output
    assert any(
        weight.any() for name, weight in adapter_weights(tmp_path).items() if "lora_B" in name
    )
    assert (tmp_path / "report.html").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--env_args", {"dataset_path": "absent.jsonl"}], "absent.jsonl: no such file"),
        (
            ["--env_args", {"dataset_path": "broken.jsonl"}],
            "broken.jsonl, line 2: 'brand' is missing",
        ),
        (["--env_args", {"description_levels": "breif"}], "Did you mean 'brief'"),
        (["--env_args", {"eval_sise": 1}], "Did you mean 'eval_size'"),
        (["--env_args", "{oops"], "--env_args is not valid JSON"),
        (["--env", "CzechBear-v0"], "Did you mean 'CzechBeer-v0'"),
        (["--max_step", 1], "Did you mean '--max_steps'"),
        (["--config", "typo.yaml"], "typo.yaml: Unknown setting 'lora_rank'"),
        (
            ["--per_device_train_batch_size", 12, "--num_generations", 8],
            "8 or 16, or --num_generations 2 or 3",
        ),
        (["--max_completion_length", 500], "the prompt is too long"),
        (["--output_dir", "."], "is not empty"),
        (["--resume_from_checkpoint", "nowhere"], "no run or checkpoint"),
        (["--keep_best"], "needs --validation_size"),
        (["--loss_type", "dapoo"], "Did you mean 'dapo'"),
        (["--config", "revers_words"], "Did you mean 'reverse_words'"),
        (["--config", "deep.yaml"], "nested too deeply"),
        (["--env", "CartPole-v1"], "text (str)"),
        (["--seeds", "1,1"], "different whole numbers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_one_message_before_any_model_loads(
    flags, message, tmp_path, tiny_model, monkeypatch, cli
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(loading, "load_model")
    write_jsonl(tmp_path / "broken.jsonl", [beer_rows()[0], {"description": "x"}])
    (tmp_path / "typo.yaml").write_text("lora_rank: 4")
    (tmp_path / "deep.yaml").write_text("env_args: " + "[" * 5000 + "]" * 5000)
    status, _, errors = cli("train", "--model_name_or_path", tiny_model, *flags)
    assert status == 2 and message in errors and errors.count("error:") == 1
    assert not (tmp_path / "runs").exists()


def test_flags_override_yaml(tmp_path):
    (tmp_path / "a.yaml").write_text(
        "env: word_count\nenv_args: {seed: 3, min_words: 2}\n"
        "learning_rate: 1e-4\nseed: 5\nuse_muon: false"
    )
    config = parse_flags(
        [
            "--config",
            str(tmp_path / "a.yaml"),
            "--seed",
            "6",
            "--env_args",
            '{"seed": 4}',
            "--share_prefixes",
            "false",
        ]
    )
    assert (config.env_id, json.loads(config.env_args), config.learning_rate) == (
        "word_count",
        {"seed": 4, "min_words": 2},
        1e-4,
    )
    assert (config.seed, config.use_muon, config.share_prefixes) == (6, False, False)


@pytest.mark.parametrize("preset", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_presets_parse_and_name_real_arguments(preset):
    from guessgym.registry import find_task, task_class

    job = ["--dataset", "rows.csv"] * (preset.stem == "calculator")
    config = parse_flags(["--config", str(preset), *job])
    arguments, for_eval = (json.loads(a or "{}") for a in (config.env_args, config.eval_env_args))
    if job:
        assert tools_named(config.tools) and tools_named(config.reward)
    elif find_task(config.env_id):
        assert task_class(config.env_id).parse_arguments(arguments)
    else:
        assert open_game(config.env_id, arguments, for_eval).size("eval")


@pytest.mark.slow
def test_a_stuck_run_names_the_settings(quick):
    with pytest.warns(DataWarning) as caught:
        train(
            quick(
                format_warmup_steps=0, max_steps=5, sample_candidates=False, max_completion_length=2
            )
        )
    said = " ".join(str(warning.message) for warning in caught)
    assert "--max_completion_length (now 2)" in said and "any advantage" in said


def test_collapse_is_noticed(task_arguments):
    health = HealthCheck(open_game("CzechBeer-v0", {}), 16)
    batch = [
        Rollout("", "", "", "", "", "a", answer, 0, {"brand_exact_match": answer == "a"})
        for answer in "abc"
    ]
    with pytest.warns(DataWarning, match="collapsed"):
        for _ in range(5):
            health.observe(batch, True)


def test_muon_agrees_with_torchs():
    torch.manual_seed(0)
    ours, theirs = (torch.zeros(40, 8, requires_grad=True) for _ in range(2))
    optimizers = (
        Muon([ours], lr=0.1),
        torch.optim.Muon([theirs], 0.1, 0, 0.9, adjust_lr_fn="match_rms_adamw"),
    )
    for _ in range(3):
        ours.grad = torch.randn(40, 8)
        theirs.grad = ours.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


@pytest.mark.slow
def test_bfloat16_weights_train_and_their_adapter_counts(quick, trained_run, tmp_path):
    config = quick(
        dtype="bfloat16", init_adapter=str(trained_run), format_warmup_steps=0, max_eval_examples=-1
    )
    assert train(config)["stages"]["grpo"]["brand_exact_match"] > 0.8
    tokens = torch.tensor([[5, 6, 7, 8]])
    low, full = (
        loading.load_for_inference(str(tmp_path / "run"), dtype)[0](tokens).logits
        for dtype in (torch.bfloat16, torch.float32)
    )
    assert low.dtype == torch.bfloat16 and (low - full).norm() < 0.05 * full.norm()


@pytest.mark.parametrize(
    ("given", "noted"),
    [
        ({}, False),
        ({"max_completion_length": 64}, True),
        ({"max_completion_length": 64, "sample_candidates": False}, False),
    ],
)
def test_room_for_reasoning_names_sample_candidates(given, noted, quick):
    assert ("--sample_candidates false" in " ".join(plan_of(quick(**given)).remarks)) == noted


@pytest.mark.slow
@pytest.mark.usefixtures("float32")
def test_int8_trains_and_its_scores_are_the_exact_models(quick, trained_run, tmp_path, cli):
    settings = {"init_adapter": str(trained_run), "format_warmup_steps": 0, "max_eval_examples": -1}
    exact = train(quick("exact", quantize="none", **settings))
    quantized = train(quick(quantize="int8", **settings))
    assert quantized["stages"]["base"] == exact["stages"]["base"]
    first, second = adapter_weights(tmp_path / "exact"), adapter_weights(tmp_path / "run")
    assert not all(first[name].equal(second[name]) for name in first)
    report = json.loads(cli("eval", "-m", tmp_path / "run", "--json")[1])
    assert report["metrics"]["reward"]["mean"] == quantized["stages"][quantized["kept"]]["reward"]
