"""`ClassifyImages-v0`: from a folder of photos to a guesser, with a tiny model that sees."""

import json
import shutil
import unicodedata
import warnings

import gymnasium
import numpy as np
import pytest
import torch
import trl
from datasets import Dataset
from gymnasium.utils.env_checker import check_env
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from guessgym import DataWarning, InputError, read_table
from guessgym.data.images import image_of, image_urls
from guessgym_train import GRPOTrainer, Guesser
from guessgym_train.engine.tree.engine import TreeEngine
from guessgym_train.runs.folder import RunFolder
from recipe_parts import episode_trainer, gradient
from samples import messages_at, write_photos
from tiny import save_tiny_seeing_model

pytestmark = pytest.mark.filterwarnings("ignore::guessgym.DataWarning")
ID = "ClassifyImages-v0"


@pytest.fixture(scope="module")
def seeing_model(tmp_path_factory):
    return save_tiny_seeing_model(tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def photos(tmp_path):
    write_photos(tmp_path / "photos")
    return tmp_path / "photos"


def test_it_passes_check_env_and_shows_no_file_name(photos):
    env = gymnasium.make(ID, images_dir=photos, levels="sharp,tiny")
    with warnings.catch_warnings(action="error"):
        check_env(env.unwrapped)
    task = env.unwrapped.task
    sides = [{example.group for example in task.examples(split)} for split in ("train", "eval")]
    assert [len(side) for side in sides] == [12, 3] and sides[0].isdisjoint(sides[1])
    for index, paid in enumerate([1.05, 2.05]):
        observation, info = env.reset(options={"index": index})
        assert ".jpg" not in json.dumps([observation["text"], info])
        assert env.step(task.gold_reply(task.examples("train")[index]))[1] == pytest.approx(paid)


def test_the_tree_gives_the_plain_passes_logprobs_and_gradients(seeing_model, photos, quick):
    env = gymnasium.make(ID, images_dir=photos)
    config = quick(env_id=ID, model_name_or_path=seeing_model, dtype="float32", lora_layers=2)
    trainer = episode_trainer(config, env, [0])
    policy, processor = trainer.policy, AutoProcessor.from_pretrained(seeing_model)
    pairs, plain = [], []
    for index in range(3):
        chat = messages_at(env, "train", index)
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        photo = {"images": [image_of(image_urls(chat)[0])], "do_image_splitting": False}
        for answer in ("red", "blue"):
            pairs.append((policy.codec.prompt(chat), reply := policy.codec.reply(answer)))
            inputs = processor(text=f"{text}{answer}", **photo, return_tensors="pt")
            logits = policy.model(**inputs).logits[0, -len(reply) :]
            plain.append(logits.log_softmax(-1)[range(len(reply)), reply].sum())
    parts = policy.engine.score(pairs).logprobs.split([len(reply) for _, reply in pairs])
    plain, on_tree = torch.stack(plain), torch.stack([part.sum() for part in parts])
    assert isinstance(policy.engine, TreeEngine) and len(set(plain.tolist())) == 6
    torch.testing.assert_close(on_tree, plain, rtol=0, atol=1e-3)
    expected = gradient(trainer, plain.sum())
    torch.testing.assert_close(gradient(trainer, on_tree.sum()), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
def test_a_folder_of_photos_becomes_a_guesser(seeing_model, photos, tmp_path, cli, monkeypatch):
    run, export = tmp_path / "run", tmp_path / "export"
    flags = ["--config", "photos", "--env_args", {"images_dir": str(photos)}, "--output_dir", run]
    flags += ["--model_name_or_path", seeing_model, "--learning_rate", 0.01]
    flags += ["--format_warmup_steps", 40, "--prompts_per_step", 6, "--log_rows"]
    assert cli("train", *flags, "--max_steps", 40)[0] == 0
    summary = RunFolder(run).read("summary.json")
    assert (
        summary["stages"]["warmup"]["exact_match"] < summary["stages"]["grpo"]["exact_match"] == 1
    )
    assert summary["baselines"]["linear probe"]["exact_match"]["mean"] == 1
    assert list(run.glob("wandb/**/media/images/**/*.png"))
    assert cli("export", run, export)[0] == 0
    assert Guesser.load(export).predict([photos / "blue/0.jpg", photos / "no.jpg"]) == [
        "blue",
        None,
    ]

    monkeypatch.delattr("transformers.models.idefics3.Idefics3VisionTransformer.forward")
    assert cli("train", "--resume_from_checkpoint", run, "--max_steps", 41)[0] == 0
    assert json.loads(cli("eval", "-m", run, "--json")[1])["metrics"]["exact_match"]["mean"] == 1
    ranking = json.loads(
        cli("guess", "--adapter", run, "--image", photos / "red/1.jpg", "--json")[1]
    )
    assert ranking["guesses"][0]["answer"] == "red"
    assert cli("predict", run, photos, "-o", tmp_path / "all.csv")[0] == 0
    rows = read_table(tmp_path / "all.csv", ["image_path", "guess"])
    assert len(rows) == 15 and all(r.text("image_path").startswith(r.text("guess")) for r in rows)


@pytest.mark.slow
def test_mistakes_have_thumbnails_in_the_report(seeing_model, photos, quick, tmp_path):
    from guessgym_train import train

    train(quick(model_name_or_path=seeing_model), gymnasium.make(ID, images_dir=photos))
    assert (tmp_path / "run/report.html").read_text().count('src="data:image/') == 3


def test_the_drop_in_trainer_takes_trls_image_datasets(seeing_model, photos, tmp_path):
    chat = [{"role": "user", "content": "Which colour?"}]
    rows = [{"prompt": chat, "image": Image.open(file)} for file in sorted(photos.glob("*/0.jpg"))]
    settings = {"max_steps": 1, "num_generations": 4, "max_completion_length": 4, "bf16": False}
    settings |= {"use_cpu": True, "report_to": "none", "learning_rate": 0.01, "save_strategy": "no"}

    def trained(kind):
        model = AutoModelForImageTextToText.from_pretrained(seeing_model)
        trainer = kind(
            model,
            lambda completion_ids, **_: [float(ids[0] % 3) for ids in completion_ids],
            trl.GRPOConfig(tmp_path / "out", **settings),
            Dataset.from_list(rows),
            processing_class=AutoProcessor.from_pretrained(seeing_model),
        )
        trainer.train()
        return torch.cat([weight.flatten() for weight in model.parameters()])

    with pytest.warns(UserWarning, match="hold images"):
        assert trained(GRPOTrainer).equal(trained(trl.GRPOTrainer))


def test_photos_as_people_have_them(tmp_path):
    upright = np.zeros((40, 40, 3), np.uint8)
    upright[:20] = 255
    image, turned = Image.fromarray(upright), Image.Exif()
    turned[0x0112] = 6
    (folder := tmp_path / unicodedata.normalize("NFD", "Krušovice")).mkdir()
    image.rotate(90).save(folder / "turned.JPG", exif=turned)
    image.convert("CMYK").save(folder / "print.jpg")
    Image.fromarray(upright[..., 0].astype(np.uint16) * 250).save(folder / "deep.png")
    Image.fromarray(np.dstack([0 * upright, 255 - upright[..., 0]])).save(folder / "clear.png")
    import pillow_heif

    pillow_heif.from_pillow(image).save(folder / "phone.HEIC")
    for name in (".DS_Store", "._turned.JPG", "turned.xmp", "broken.jpg"):
        (folder / name).write_bytes(b"not a photo")
    (tmp_path / "Zubr").mkdir()
    image.save(tmp_path / "Zubr/only.webp")
    with pytest.warns(DataWarning) as caught:
        env = gymnasium.make(ID, images_dir=tmp_path).unwrapped
    said = " ".join(str(warning.message) for warning in caught)
    assert "1 broken files" in said and "broken.jpg" in said and "stays in train: Zubr" in said
    assert list(env.task.candidates) == ["Krušovice", "Zubr"]
    places = [("eval", 0), *(("train", index) for index in range(5))]
    for split, index in places:
        pixels = env.reset(options={"split": split, "index": index})[0]["image"]
        assert pixels[:100].mean() > 230 and pixels[-100:].mean() < 25


def test_the_audit_finds_a_resized_copy_in_both_splits(photos, tmp_path, cli):
    shutil.copytree(photos, held_out := tmp_path / "eval")
    for file in held_out.glob("*/*.jpg"):
        image = Image.open(file).resize((96, 72))
        (image if file.match("red/0.jpg") else image.rotate(180)).save(file)
    arguments = {"images_dir": str(photos), "eval_images_dir": str(held_out)}
    status, output, _ = cli("audit", ID, "-a", arguments)
    assert status == 1 and "red/0.jpg" in output and "red/1.jpg" not in output


def test_a_model_that_cannot_see_is_told_of_one_that_can(photos, quick):
    from guessgym_train import train

    with pytest.raises(InputError, match="SmolVLM-256M"):
        train(quick(), gymnasium.make(ID, images_dir=photos))
