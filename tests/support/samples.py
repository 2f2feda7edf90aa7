"""Small datasets for every task, and ways to play and launch them."""

import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
from PIL import Image

from guessgym.game import Case
from guessgym.loader import game_of
from guessgym.play import openings
from guessgym.rollouts import scripted

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
VERIFIERS_IDS = {
    "CzechBeer-v0": "czech-beer-brand-name",
    "WordCount-v0": "word_count",
    "NighttimeLights-v0": "finalyser-nighttime-lights",
    "SpamDetection-v0": "spam-detection-rl-environment",
    "FutureXPast-v0": "futurex-past",
    "Classify-v0": "guessgym-classify",
    "CzechBeerHints-v0": "czech-beer-hints",
}
EMBLEMS = {"Kozel": "goat", "Zubr": "bison", "Krušovice": "crown"}
_FILLER = "red green tall round shiny plain old dark gold white small wide worn neat pale bold"


def play(env, split, index, *replies):
    """The rollout of an episode with these replies."""
    [rollout] = scripted(game_of(env), [Case(split, index)], lambda e: replies[len(e.turns)])
    return rollout


def messages_at(env, split, index):
    return openings(game_of(env), [Case(split, index)])[0].messages


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(folder, *command, check=True):
    """Runs a script in two CPU processes."""
    launch = ["--nproc_per_node=2", "--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    loopback = "lo" if sys.platform == "linux" else "lo0"
    environment = {**os.environ, "ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": loopback}
    return subprocess.run(
        [BIN / "torchrun", *launch, *command], env=environment, cwd=folder, check=check, timeout=240
    )


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(r, ensure_ascii=False) + "\n" for r in rows), "utf-8")
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


def beer_rows(count=10):
    rng = random.Random(0)

    def text(words, emblem):
        return " ".join([*rng.sample(_FILLER.split(), words), emblem])

    return [
        {
            "brand": brand,
            "aliases": [f"Pivovar {brand}"],
            "description": text(5, emblem),
            "description_short": text(4, emblem),
            "description_brief": text(3, emblem),
        }
        for brand, emblem in EMBLEMS.items()
        for _ in range(count)
    ]


def futurex_row(name, question, gold, options=(), boxed="\\boxed{YOUR_PREDICTION}", level=1):
    listed = "".join(f"\n{chr(65 + i)}.  the outcome be {text}" for i, text in enumerate(options))
    prompt = (
        f'Forecast. The event to be predicted: "{question}{listed}"\n'
        f"IMPORTANT: Your final answer MUST end so:\n{boxed}\nNever refuse."
    )
    return {"id": name, "title": question, "prompt": prompt, "ground_truth": gold, "level": level}


def write_futurex(folder, rows):
    folder.mkdir(exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), folder / "train-0.parquet")
    return str(folder)


def write_night_lights(root):
    (root / "deep" / "er").mkdir(parents=True)
    table = ["code,year,gdp"]
    for number in range(1, 11):
        code = "AA" + chr(64 + number)
        table.append(f"{code},2000,{number**2 * 10**9}")
        for copy in range(2):
            image = Image.new("L", (10 + number + copy, 12), 20 * number)
            image.save(root / "deep" / "er" / f"{code}_2000.png_0_{copy}.jpeg")
    (root / "gdp_melted.csv").write_text("\n".join(table))
    return str(root)


def write_photos(root, count=5):
    """A folder for each colour, of blotchy photos in that colour."""
    rng = random.Random(0)
    for band, label in enumerate(["red", "green", "blue"]):
        (root / label).mkdir(parents=True)
        for number in range(count):
            pixels = bytes(rng.randrange(90) + 160 * (n % 3 == band) for n in range(8 * 8 * 3))
            Image.frombytes("RGB", (8, 8), pixels).resize((64, 48)).save(
                root / label / f"{number}.jpg"
            )
    return str(root)


def write_task_data(folder):
    rows = beer_rows()
    spam = [{"text": r["description"], "label": int(r["brand"] == "Zubr")} for r in rows]
    topics = [
        {"text": r["description"], "label": r["brand"], "tier": 1 + n % 2}
        for n, r in enumerate(rows)
    ]
    questions = [
        futurex_row(
            f"q{n}", r["description"], f"['{'ABC'[n % 3]}']", ["x", "y", "z"], level=1 + n % 4
        )
        for n, r in enumerate(rows)
    ]
    beer = {"dataset_path": write_jsonl(folder / "beer.jsonl", rows), "eval_size": 6}
    return {
        "CzechBeer-v0": beer,
        "CzechBeerHints-v0": beer,
        "WordCount-v0": {"num_examples": 20, "max_words": 12},
        "NighttimeLights-v0": {"root_path": write_night_lights(folder / "lights")},
        "SpamDetection-v0": {"data_path": write_jsonl(folder / "spam.jsonl", spam)},
        "FutureXPast-v0": {
            "data_dir": write_futurex(folder / "future", questions),
            "num_eval_examples": 6,
        },
        "Classify-v0": {
            "data_path": write_jsonl(folder / "topics.jsonl", topics),
            "level_column": "tier",
            "level_rewards": {"2": 3.0},
        },
    }
