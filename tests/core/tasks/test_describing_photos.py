import base64
import io
import json
import signal
import subprocess
import sys
import threading
import unicodedata

import pytest
from PIL import Image
from pillow_heif import register_heif_opener

from czech_beer_brand_name import CzechBeer
from guessgym.data.images import data_url, read_photo
from loopback import completion, failure, prompt_of
from samples import ROOT, read_jsonl, write_jsonl

LONG = " ".join(["A tall brown KOZEL bottle with a goat."] * 4)


def decoded(url):
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def shorten(request):
    words = int(prompt_of(request).split("at most ")[1].split()[0])
    return " ".join(["Kozla", *["goat"] * (words - 1)])


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "photos").mkdir()
    for number in range(6):
        Image.new("RGB", (8, 8 + number)).save(tmp_path / f"photos/kozel_{number}.png")
    return tmp_path / "photos"


@pytest.fixture
def rows_file(tmp_path):
    rows = [
        {"brand": "Kozel", "description": f"{LONG} {n}", "My Note": [n], "image_path": "a.png"}
        for n in range(6)
    ]
    return write_jsonl(tmp_path / "rows.jsonl", rows)


def test_photos_as_phones_and_shops_make_them(tmp_path):
    register_heif_opener()
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (6000, 3000)).save(tmp_path / "turned.JPG", exif=exif)
    Image.new("RGBA", (9, 9)).save(tmp_path / "clear.png")
    Image.new("P", (9, 9)).save(tmp_path / "clear.gif", transparency=0)
    for name in ("red.webp", "red.HEIC", "red.tif"):
        Image.new("RGB", (64, 32), "red").convert("CMYK" if "tif" in name else "RGB").save(
            tmp_path / name
        )
    turned = decoded(data_url(read_photo(tmp_path / "turned.JPG", 1024)))
    assert turned.size == (512, 1024) and not turned.getexif()
    for pattern, colour in (("clear.*", (255, 255, 255)), ("red.*", (255, 0, 0))):
        for path in tmp_path.glob(pattern):
            assert decoded(data_url(read_photo(path, 1024))).getpixel((4, 4)) == pytest.approx(
                colour, abs=6
            )


def test_describe_names_masks_and_skips_a_corrupt_image(tmp_path, server, cli):
    names = [
        "pilsner_urquell_01.JPG",
        unicodedata.normalize("NFD", "sub/krušovice (2).png"),
        "kozel/IMG_E0042 copy.png",
    ]
    for name in names:
        (tmp_path / "in" / name).parent.mkdir(exist_ok=True, parents=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "in" / name)
    (tmp_path / "in/zubr_1.jpg").write_bytes(b"not an image")
    server.respond = lambda request: "Says Kozla, Krusovic or Urquell."
    out = tmp_path / "out/rows.jsonl"
    status, output, errors = cli(
        "describe", "--images-dir", tmp_path / "in", "--out", out, "-b", server.url
    )
    assert status == 1 and "zubr_1.jpg: not a readable image" in errors and "Masked 3" in output
    assert {row["brand"]: row["description"] for row in read_jsonl(out)} == {
        "Kozel": "Says [brand], Krusovic or Urquell.",
        "Krušovice": "Says Kozla, [brand] or Urquell.",
        "Pilsner Urquell": "Says Kozla, Krusovic or [brand].",
    }
    assert all((out.parent / row["image_path"]).is_file() and row["id"] for row in read_jsonl(out))
    assert (
        len(CzechBeer(dataset_path=out, eval_size=0, description_levels="detailed").candidates) == 3
    )


def test_labels_give_brands_and_aliases_and_a_flag_keeps_names(photos, tmp_path, server, cli):
    labels = [
        {"image_path": "kozel_0.png", "brand": "Zubr", "aliases": ["Bizon"]},
        {"image_path": "photos/kozel_1.png", "brand": "zubr"},
    ]
    flags = [
        "--images-dir",
        photos,
        "--labels-jsonl",
        write_jsonl(tmp_path / "labels.jsonl", labels),
        "-b",
        server.url,
    ]
    server.respond = lambda request: "A Bizon."
    for name, extra, text in (("a", [], "A [brand]."), ("b", ["--keep-brand-names"], "A Bizon.")):
        assert cli("describe", *flags, *extra, "--out", tmp_path / name)[0] == 0
        assert [row["description"] for row in read_jsonl(tmp_path / name)] == [text] * 2
    write_jsonl(tmp_path / "labels.jsonl", [{**row, "brand": "Bizon"} for row in labels])
    assert cli("describe", *flags, "--out", tmp_path / "b")[0] == 0 and len(server.requests) == 4
    assert {(row["brand"], row["description"]) for row in read_jsonl(tmp_path / "b")} == {
        ("Bizon", "A [brand].")
    }


@pytest.mark.parametrize(
    ("reply", "message", "status", "calls"),
    [
        (failure(401, "No auth credentials found"), "refused the key", 2, 3),
        (failure(404, "No endpoints found that support image input"), "does not take images", 2, 3),
        (
            (200, {"error": {"code": 402, "message": "Insufficient credits"}}, {}),
            "quota or credit",
            2,
            3,
        ),
        (
            (200, {"error": {"code": 502, "message": "Provider failed"}}, {}),
            "Provider failed",
            1,
            6,
        ),
        (completion(" "), "empty", 1, 6),
    ],
)
def test_describe_keeps_paid_rows_and_continues(
    photos, tmp_path, server, cli, reply, message, status, calls
):
    command = [
        "describe",
        "--images-dir",
        photos,
        "--out",
        tmp_path / "out.jsonl",
        "-b",
        server.url,
        "-c",
        1,
        "--max-retries",
        0,
    ]
    server.respond = lambda request: reply if len(server.requests) > 2 else LONG
    result = cli(*command)
    assert (result[0], len(server.requests)) == (status, calls) and message in result[2]
    server.respond = lambda request: LONG
    assert cli(*command)[0] == 0 and len(server.requests) == calls + 4
    assert len({row["id"] for row in read_jsonl(tmp_path / "out.jsonl")}) == 6


def test_a_reply_that_only_names_the_brand_is_asked_for_again(photos, tmp_path, server, cli):
    server.respond = lambda request: LONG if request["temperature"] else "Kozell."
    out = tmp_path / "out.jsonl"
    assert cli("describe", "--images-dir", photos, "--out", out, "-b", server.url)[0] == 0
    assert ["goat" in row["description"] for row in read_jsonl(out)] == [True] * 6


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
@pytest.mark.parametrize("script", ["build_image_ocr_dataset", "generate_description_levels"])
@pytest.mark.slow
def test_a_killed_script_continues_without_paying_twice(
    script, number, photos, rows_file, tmp_path, server
):
    describing = script.startswith("build")
    out = tmp_path / "out.jsonl" if describing else rows_file
    source = ["--images-dir", photos] if describing else ["--in", rows_file]
    command = [
        sys.executable,
        ROOT / f"scripts/{script}.py",
        *source,
        "--out",
        out,
        "-b",
        server.url,
        "-c",
        "1",
    ]
    stalled, release = threading.Event(), threading.Event()

    def respond(request):
        if len(server.requests) == 4:
            stalled.set()
            release.wait(30)
        return LONG if describing else shorten(request)

    server.respond = respond
    with subprocess.Popen(command) as process:
        assert stalled.wait(60)
        process.send_signal(number)
    release.set()
    assert len(read_jsonl(out)) == (3 if describing else 6)
    subprocess.run(command, check=True)
    rows = read_jsonl(out)
    assert len(rows) == 6 and all(
        row["description" if describing else "description_brief"] for row in rows
    )
    assert len(server.requests) <= (7 if describing else 13)


@pytest.mark.parametrize(
    "respond", [shorten, lambda _: LONG * 2, lambda _: "Kozel"], ids=["obedient", "wordy", "curt"]
)
def test_levels_shrink_mask_and_keep_other_fields(respond, rows_file, tmp_path, server, cli):
    server.respond, out = respond, tmp_path / "sub/out.jsonl"
    command = ["levels", "--in", rows_file, "--out", out, "--num-levels", 4, "-b", server.url]
    assert cli(*command)[0] == 0
    for number, row in enumerate(read_jsonl(out)):
        texts = [row[f"description{suffix}"] for suffix in ("", "_short", "_brief", "_minimal")]
        assert [len(text) for text in texts] == sorted({len(text) for text in texts}, reverse=True)
        assert "koz" not in " ".join(texts).lower()
        assert (row["My Note"], row["image_path"]) == ([number], "../a.png")
    paid = len(server.requests)
    assert "6 already done" in cli(*command)[1] and len(server.requests) == paid


def test_another_file_is_not_overwritten(rows_file, photos, tmp_path, server, cli):
    other = write_jsonl(tmp_path / "other.jsonl", [{"precious": 1}])
    for command in (["levels", "--in", rows_file], ["describe", "--images-dir", photos]):
        assert cli(*command, "--out", other, "-b", server.url)[0] == 2
    assert read_jsonl(other) == [{"precious": 1}]


@pytest.mark.slow
def test_openrouter_needs_its_key_and_a_local_text_model_refuses_images(
    photos, tmp_path, tiny_model, cli
):
    command = ["describe", "--images-dir", photos, "--out", tmp_path / "out.jsonl"]
    assert "OPENROUTER_API_KEY is not set" in cli(*command)[2]
    assert "does not take images" in cli(*command, "--local", "--model", tiny_model)[2]


@pytest.mark.slow
def test_levels_with_a_local_model(rows_file, tiny_model, cli):
    local = ["--local", "--model", tiny_model, "--max-tokens", 12]
    assert cli("levels", "--in", rows_file, "--out", rows_file, *local)[0] == 0
    assert all(
        0 < len(row["description_short"]) < len(row["description"]) for row in read_jsonl(rows_file)
    )


@pytest.mark.slow
def test_guess_from_a_photo(trained_run, photos, server, cli):
    server.respond = lambda request: "Zubr round gold goat"
    report = json.loads(
        cli(
            "guess",
            "--adapter",
            trained_run,
            "--image",
            photos / "kozel_0.png",
            "-b",
            server.url,
            "--json",
        )[1]
    )
    assert report["text"] == "[brand] round gold goat" and len(report["guesses"]) == 3
