"""Data and arguments for which the last release's splits are known."""

import hashlib
import json

from samples import (
    beer_rows,
    futurex_row,
    write_futurex,
    write_jsonl,
    write_night_lights,
    write_photos,
)


def write_cases(folder):
    """Write the data, and return each case's environment and arguments by the case's name."""
    rows = beer_rows(8)
    rows += [rows[0], {**rows[9], "description": rows[9]["description"].upper()}]
    del rows[3]["description_brief"]
    beer = {"dataset_path": str(write_jsonl(folder / "beer.jsonl", rows))}
    beer_eval = str(write_jsonl(folder / "beer-eval.jsonl", rows[5:12]))

    texts = [{"text": f"text {n % 35}", "label": "spam" if n % 3 else "ham"} for n in range(40)]
    texts.append({"text": "TEXT 3!", "label": "ham"})
    table = str(write_jsonl(folder / "texts.jsonl", texts))
    (folder / "spam").mkdir()
    write_jsonl(folder / "spam/train.jsonl", texts)
    other = str(write_jsonl(folder / "spam/test.jsonl", texts[2:9]))

    photos = {"images_dir": str(write_photos(folder / "photos", 6))}
    eval_photos = str(write_photos(folder / "eval-photos", 1))
    lights = {"root_path": str(write_night_lights(folder / "lights"))}
    (folder / "futurex").mkdir()
    questions = [futurex_row(f"q{n % 17}", f"Who wins {n % 19}?", "['x']") for n in range(22)]
    futurex = {"data_dir": str(write_futurex(folder / "futurex", questions))}

    lines = [f"What is {n % 27}?,{n % 27}\n" for n in range(30)]
    (folder / "job.csv").write_text("Question,answer\n" + "".join(lines) + "what is 2,2\n")
    (folder / "job-eval.csv").write_text("Question,answer\n" + "".join(lines[:5]))
    (folder / "checks.py").write_text(
        "def right(completions, answer, **_):\n    return [0.0 for _ in answer]\n"
    )
    job = {"dataset": str(folder / "job.csv"), "reward": f"{folder}/checks.py:right"}

    stable = {"stable_split": True}
    return {
        "starter": ("CzechBeer-v0", {"eval_size": 100}),
        "beer": ("CzechBeer-v0", beer | {"description_levels": "brief"}),
        "beer-stable": ("CzechBeer-v0", beer | stable | {"eval_size": 6}),
        "beer-eval-file": ("CzechBeer-v0", beer | {"eval_dataset_path": beer_eval}),
        "hints": ("CzechBeerHints-v0", beer),
        "hints-stable": ("CzechBeerHints-v0", beer | stable),
        "classify": ("Classify-v0", {"data_path": table}),
        "classify-stable": ("Classify-v0", {"data_path": table} | stable),
        "classify-eval-file": ("Classify-v0", {"data_path": table, "eval_path": other}),
        "spam": ("SpamDetection-v0", {"data_path": table, "max_examples": 7}),
        "spam-folder": ("SpamDetection-v0", {"data_path": str(folder / "spam")}),
        "photos": ("ClassifyImages-v0", photos | {"max_per_label": 3, "levels": "tiny,sharp"}),
        "photos-stable": ("ClassifyImages-v0", photos | stable),
        "photos-eval-folder": ("ClassifyImages-v0", photos | {"eval_images_dir": eval_photos}),
        "lights": ("NighttimeLights-v0", lights | {"max_examples": 9}),
        "futurex": ("FutureXPast-v0", futurex | {"num_eval_examples": 5}),
        "futurex-mirrored": ("FutureXPast-v0", futurex | {"num_train_examples": 9}),
        "words": ("WordCount-v0", {}),
        "reasoning": ("reasoning-gym/chain_sum", {"size": 60}),
        "job": ("job", job),
        "job-eval-file": ("job", job | {"eval_dataset": str(folder / "job-eval.csv")}),
    }


def summary(splits):
    """Return a hash of both splits' ids, texts, answers and clusters, in their order."""
    fields = [[(e.id, e.text, e.answer, e.cluster) for e in split] for split in splits]
    return hashlib.sha256(json.dumps(fields).encode()).hexdigest()[:12]
