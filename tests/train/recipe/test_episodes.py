"""Training and evaluating on environments of any kind and length."""

import io
import json
import shutil

import gymnasium
import pytest
import torch
from guessgym_examples.guess_number import GuessNumber
from guessgym_examples.reverse_words import ReverseWords
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import TransformAction, TransformObservation, TransformReward
from safetensors.torch import load_file

import wandb_files
from games import Echo, Noisy
from guessgym.loader import open_game
from guessgym.rollouts import scripted
from guessgym_train import train
from guessgym_train.runs.folder import RunFolder
from recipe_parts import episode_trainer, gradient, next_batch
from samples import ROOT, messages_at, play, read_jsonl, torchrun

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
GAMES = ROOT / "tests/support/games.py"
ASK = "<ask>more</ask>"
FORGETFUL = (
    "{% for m in messages %}{{ '…' if m.role == 'assistant' and not loop.last else m.content }}"
    "{% endfor %}{{ '=' if add_generation_prompt else '<end>' }}"
)


@pytest.fixture
def flags(tiny_model):
    return ["--model_name_or_path", tiny_model, "--dtype", "float32", "--max_eval_examples", "8"]


@pytest.mark.parametrize("tree", [True, False], ids=["tree", "TRL's path"])
@pytest.mark.parametrize("template", [None, FORGETFUL], ids=["plain", "rewriting"])
@pytest.mark.slow
def test_the_loss_covers_exactly_the_sampled_ids(template, tree, quick, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model, tmp_path / "model")
    if template:
        (model / "chat_template.jinja").write_text(template, "utf-8")
    settings = {"model_name_or_path": str(model), "dtype": "float32", "share_prefixes": tree}
    config = quick(env_id="Noisy", env_args=None, max_completion_length=5, **settings)
    trainer = episode_trainer(config, Noisy(turns=3), [0, 1, 2])
    sample, sampled = trainer.sample, []

    def noting(prompts, *how):
        sampled.append(list(zip(prompts, sample(prompts, *how), strict=True)))
        return [reply for _, reply in sampled[-1]]

    trainer.sample = noting
    batch, total = next_batch(trainer), 0
    actual = gradient(trainer, trainer.compute_loss(trainer.model, batch))
    for turn in sampled:
        for (prompt, reply), advantage in zip(turn, batch["advantages"][:, 0], strict=True):
            logits = trainer.model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
            total -= advantage * logits.log_softmax(-1)[range(len(reply)), reply].sum()
    tokens = sum(len(reply) for turn in sampled for _, reply in turn)
    assert len(sampled) == 3 and actual.norm() > 0
    torch.testing.assert_close(actual, gradient(trainer, total / tokens), rtol=1e-3, atol=1e-5)


def test_history_is_computed_once(quick):
    config = quick(env_id="Echo", env_args=None, max_completion_length=2, prompts_per_step=1)
    trainer, computed = episode_trainer(config, Echo(4, ["old red goat " * 20]), [0]), []
    embedding = trainer.model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, ids: computed.append(ids[0].numel()))
    episodes = next_batch(trainer)["turns"]
    assert sum(computed) < 1.1 * sum(len(turns[-1][0]) for turns in episodes)


@pytest.mark.slow
def test_a_one_file_env_is_learned_and_shown_whole(flags, tmp_path, cli, monkeypatch):
    shutil.copy(GAMES, tmp_path / "mine.py")
    monkeypatch.chdir(tmp_path)
    learning = ["--max_steps", 50, "--learning_rate", 0.003, "--format_warmup_steps", 60]
    assert (
        cli(
            "train", "--env", "mine.py:Echo", "--output_dir", "run", "--log_rows", *flags, *learning
        )[0]
        == 0
    )
    stages = RunFolder("run").read("summary.json")["stages"]
    assert stages["warmup"]["success"] < 0.8 and stages["grpo"]["success"] == 1
    assert stages["grpo"]["turns"] == stages["grpo"]["right"] == 2
    [log] = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    assert any("train/success" in point for point in wandb_files.history(log))
    tables = [file.read_text() for file in log.parent.rglob("*.table.json")]
    assert any("assistant: b\\nuser: b\\nassistant: b" in table for table in tables)
    assert (tmp_path / "run/report.html").read_text().count('<div class="own">') == 16

    monkeypatch.chdir(ROOT)
    assert cli("eval", "-m", tmp_path / "run", "-o", tmp_path / "saved")[0] == 0
    saved = read_jsonl(tmp_path / "saved/rollouts.jsonl")
    assert len(saved) == 200 and {len(rollout["transcript"]) for rollout in saved} == {5}
    (tmp_path / "mine.py").write_text(GAMES.read_text() + "# edited")
    status, _, said = cli("train", "--resume_from_checkpoint", tmp_path / "run", "--max_steps", 51)
    assert status == 0 and "mine.py has changed" in said
    status, _, errors = cli("guess", "--adapter", tmp_path / "run", "a")
    assert status == 2 and "guessgym eval" in errors


@pytest.mark.slow
def test_an_env_that_raises_stops_the_run_and_loses_nothing(flags, tmp_path, cli, monkeypatch):
    flags += ["--env", f"{GAMES}:Noisy", "--max_steps", 4, "--max_eval_examples", 0]
    flags += ["--format_warmup_steps", 0, "--report_to", "none"]
    assert cli("train", *flags, "--output_dir", tmp_path / "whole")[0] == 0
    monkeypatch.setenv("ECHO_FUSE", "345")
    with pytest.raises(ZeroDivisionError, match=r"the game broke\n.*seed=\d+"):
        cli("train", *flags, "--output_dir", tmp_path / "broken")
    monkeypatch.delenv("ECHO_FUSE")
    assert cli("train", "--resume_from_checkpoint", tmp_path / "broken/checkpoint-2")[0] == 0
    weights = (tmp_path / name / "adapter_model.safetensors" for name in ("whole", "broken"))
    torch.testing.assert_close(*map(load_file, weights), rtol=0, atol=0)


@pytest.mark.slow
def test_two_processes_play_episodes_of_different_lengths(flags, tmp_path):
    flags += ["--env", "CzechBeerHints-v0", "--max_steps", "2", "--format_warmup_steps", "1"]
    flags += ["--prompts_per_step", "3", "--per_device_train_batch_size", "30"]
    torchrun(tmp_path, ROOT / "tests/support/two_processes.py", *flags, "--output_dir", "run")
    main, other = (torch.load(tmp_path / f"rank{rank}.pt")["weights"] for rank in range(2))
    torch.testing.assert_close(main, other, rtol=0, atol=0)
    assert "model, 3 hints" in RunFolder(tmp_path / "run").read("summary.json")["baselines"]


@pytest.mark.parametrize("kind", ["plain", "task"])
def test_wrappers_of_reward_observation_and_action_apply(kind, task_arguments):
    env, replies, paid = Echo(letters="a"), ["A", "A"], 2
    if kind == "task":
        env = gymnasium.make("CzechBeerHints-v0", **task_arguments["CzechBeerHints-v0"])
        gold = env.unwrapped.task.gold_reply(env.unwrapped.task.examples("eval")[0])
        replies, paid = [ASK.upper(), gold.upper()], 1.55
    env = TransformObservation(TransformAction(env, str.lower, None), lambda o: f"{o}!", None)
    rollout = play(TransformReward(env, lambda reward: 10 * reward), "eval", 0, *replies)
    assert rollout.reward == pytest.approx(10 * paid)
    assert [turn["content"][-1] for turn in rollout.transcript[:3:2]] == ["!", "!"]


def test_changed_messages_win_over_a_changed_observation():
    class Both(gymnasium.Wrapper):
        def reset(self, **options):
            _, info = self.env.reset(**options)
            return "observation", {**info, "messages": [{"role": "user", "content": "messages"}]}

    assert messages_at(Both(gymnasium.make("CzechBeer-v0")), "eval", 0)[0]["content"] == "messages"


def test_an_endless_episode_is_ended_and_counted(server, cli):
    server.respond = lambda request: "a"
    flags = ["-a", {"turns": 99}, "--max-turns", 3, "-n", 2, "-m", "m", "-b", server.url]
    report = json.loads(cli("eval", f"{GAMES}:Echo", *flags, "--json")[1])
    assert (report["truncated"], report["metrics"]["turns"]["mean"]) == (2, 3)
    assert [m["role"] for m in server.requests[-1]["messages"]] == [
        *["user", "assistant"] * 2,
        "user",
    ]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [(f"{GAMES}:Short", {}), ("games:Noisy", {}), ("reasoning-gym/chain_sum", {"size": 40})],
    ids=["no labels", "module", "reasoning-gym"],
)
@pytest.mark.slow
def test_each_kind_of_name_trains_and_audits(name, arguments, flags, tmp_path, cli):
    flags += ["--max_steps", 2, "--format_warmup_steps", 1, "--report_to", "none"]
    assert (
        cli("train", "--env", name, "--env_args", arguments, *flags, "--output_dir", tmp_path)[0]
        == 0
    )
    config = RunFolder(tmp_path).read("summary.json")["config"]
    scale = "none" if name.startswith("reasoning-gym") else "group"
    assert (config["objective"], config["scale_rewards"]) == ("advantage", scale)
    assert json.loads(cli("eval", "-m", tmp_path, "-n", 2, "--json")[1])["rollouts"] == 2
    assert json.loads(cli("audit", name, "-a", arguments, "--json")[1])["policies"]


def test_reasoning_gym_is_scored_by_its_own_scorer_on_unseen_questions():
    game = open_game("reasoning-gym/chain_sum", {"size": 50})
    assert {r.reward for r in scripted(game, game.held_out(-1), lambda e: e.example.answer)} == {1}
    assert {r.reward for r in scripted(game, game.held_out(-1), lambda e: "no")} == {0}
    texts = [{example.text for example in game.task.examples(s)} for s in ("train", "eval")]
    assert texts[0].isdisjoint(texts[1])


@pytest.mark.slow
def test_a_task_object_trains(quick):
    task = gymnasium.make("CzechBeer-v0", eval_size=20).unwrapped.task
    assert train(quick(env_args=None), env=task)["task_arguments"]["eval_size"] == 20


@pytest.mark.parametrize(
    ("replies", "reward", "hints"),
    [
        (["GOLD"], 2.0, 0),
        ([ASK, ASK, ASK, "GOLD"], 1.0, 3),
        ([ASK, f"{ASK}GOLD"], 1.5, 1),
        ([ASK] * 4, -0.1, 3),
        ([ASK, "more"], -0.1, 1),
    ],
)
def test_the_rules_of_the_hint_game(replies, reward, hints):
    env = gymnasium.make("CzechBeerHints-v0")
    example = env.unwrapped.task.examples("train")[0]
    parts = [env.reset(options={"index": 0})[0].rpartition("\n")[2]]
    for reply in replies:
        part, earned, ended, _, info = env.step(
            reply.replace("GOLD", f"<guess>{example.answer}</guess>")
        )
        parts.append(part)
        assert ended or (earned == 0 and set(info) == {"messages"})
    metrics = info["metrics"]
    assert (ended, metrics["brand_exact_match_weighted"], metrics["hints"]) == (True, reward, hints)
    assert " ".join(parts).split() == example.text.split() or hints < 3


def test_a_guess_with_hints_is_taught_name_first_and_the_prompt_asks_only_for_the_tag():
    game = open_game("CzechBeerHints-v0", {})
    assert "Kozel <guess>Kozel</guess>" in game.choices.answers
    assert "Reply as <guess>brand</guess>." in messages_at(game.task, "eval", 0)[0]["content"]
    tag_first = open_game("CzechBeerHints-v0", {"name_first": False})
    assert "<guess>Kozel</guess>" in tag_first.choices.answers


def test_a_person_plays_a_game_turn_by_turn(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("a\na\n"))
    assert "Right. Reward 2.00" in cli("play", f"{GAMES}:Echo", "-a", {"letters": "a"}, "-n", 1)[1]


def test_a_person_who_mistypes_a_move_is_asked_again(cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\n1\n"))
    said = cli("play", "guessgym_examples.guess_number:GuessNumber", "-n", 1, "--seed", 0)[1]
    assert "higher" in said.partition("Try again")[2]


def test_the_examples_are_plain_gymnasium_and_can_be_solved():
    for env in (GuessNumber(), ReverseWords()):
        check_env(env, skip_render_check=True)
    assert set(ReverseWords().vocabulary).isdisjoint(ReverseWords(unseen=True).vocabulary)
    game = open_game("guessgym_examples.guess_number:GuessNumber", {})

    def halving(episode):
        return str(episode.env.possible[(len(episode.env.possible) - 1) // 2])

    rollouts = scripted(game, game.held_out(2000), halving)
    assert sum(r.metrics["success"] for r in rollouts) / 2000 == pytest.approx(15 / 16, abs=0.02)


@pytest.mark.slow
def test_seeds_give_a_mean_a_spread_and_one_report(quick, tmp_path):
    spread = train(quick(seeds="1,2"))["stages"]["grpo"]["reward"]
    runs = [RunFolder(tmp_path / f"run/seed-{seed}").read("summary.json") for seed in (1, 2)]
    assert spread["values"] == [run["stages"]["grpo"]["reward"] for run in runs]
    assert [run["config"]["seed"] for run in runs] == [1, 2] and spread["std"] is not None
    assert "seed-1, seed-2" in (tmp_path / "run/report.html").read_text()
    more = train(quick(seeds="1,2,3", resume_from_checkpoint="true"))["stages"]["grpo"]["reward"]
    assert len(more["values"]) == 3 and more["values"][:2] == spread["values"]


@pytest.mark.slow
def test_an_env_with_a_relative_file_resumes_from_elsewhere(flags, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "letters.txt").write_text("ab")
    (tmp_path / "filed.py").write_text(
        "from games import Echo\ndef make(letters): return Echo(letters=open(letters).read())"
    )
    flags += ["--env", "filed:make", "--env_args", {"letters": "letters.txt"}, "--max_steps", 1]
    flags += ["--format_warmup_steps", 0, "--report_to", "none", "--output_dir", "run"]
    assert cli("train", *flags)[0] == 0
    monkeypatch.chdir(ROOT)
    assert cli("train", "--resume_from_checkpoint", tmp_path / "run", "--max_steps", 2)[0] == 0
    assert json.loads(cli("eval", "-m", tmp_path / "run", "-n", 2, "--json")[1])["rollouts"] == 2
