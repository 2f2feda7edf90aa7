"""A second round of `describe` and `levels` pays only for what changed."""

import shutil
from itertools import count

import pytest
from PIL import Image

from loopback import failure, prompt_of
from samples import read_jsonl, write_jsonl

LEVELS = ("description_short", "description_brief")


class Dataset:
    """Four photos. No two of the model's replies are the same."""

    def __init__(self, folder, server, cli, in_place):
        self.photos, self.rows = folder / "photos", folder / "rows.jsonl"
        self.out = self.rows if in_place else folder / "levels.jsonl"
        self._server, self._cli, self._numbers = server, cli, count(1)
        self.photos.mkdir()
        for name in ("kozel_1", "kozel_2", "zubr_1", "zubr_2"):
            self.add(name)
        server.respond = self.respond

    def respond(self, request):
        asked = prompt_of(request).partition("at most ")[2].split() or [30]
        return " ".join([f"{request['model']}{next(self._numbers)}"] + ["a"] * (int(asked[0]) - 1))

    def add(self, name):
        Image.new("RGB", (8, 8 + next(self._numbers))).save(self.photos / f"{name}.png")

    def rename(self, old, new):
        (self.photos / f"{old}.png").rename(self.photos / f"{new}.png")

    def labels(self, **brands):
        rows = [{"image_path": f"{name}.png", "brand": brand} for name, brand in brands.items()]
        return "--labels-jsonl", write_jsonl(self.photos / "labels.jsonl", rows)

    def edit(self, path, **fields):
        first, *rest = read_jsonl(path)
        write_jsonl(path, [first | fields, *rest])

    def describe(self, *flags, **options):
        return self._run("describe", "--images-dir", self.photos, self.rows, flags, **options)

    def levels(self, *flags, **options):
        return self._run("levels", "--in", self.rows, self.out, flags, **options)

    def update(self, *flags):
        return self.describe(*flags), self.levels()

    def by_name(self):
        return {row["image_path"][7:-4]: row for row in read_jsonl(self.out)}

    def _run(self, command, flag, source, out, flags, model="old", status=0):
        """The number of calls made."""
        before = len(self._server.requests)
        api = ["-b", self._server.url, "--model", model, "--max-retries", 0, "-c", 1]
        result = self._cli(command, flag, source, "--out", out, *api, *flags)
        self.said = " ".join((result[1] + result[2]).split())
        assert result[0] == status, self.said
        return len(self._server.requests) - before


@pytest.fixture(params=[False, True], ids=["two files", "in place"])
def data(request, tmp_path, server, cli):
    dataset = Dataset(tmp_path, server, cli, request.param)
    assert dataset.update() == (4, 8)
    return dataset


def texts(row):
    return [row[column] for column in ("description", *LEVELS)]


def as_released(data):
    for path in (data.rows, data.out):
        new = ("image_sha256", "levels_written")
        write_jsonl(path, [{k: v for k, v in r.items() if k not in new} for r in read_jsonl(path)])


def test_nothing_changed_changes_nothing(data):
    before = data.out.read_bytes()
    assert data.update() == (0, 0) and data.out.read_bytes() == before


def test_a_renamed_photo_takes_its_row_to_its_new_brand(data):
    before = data.by_name()
    for old, new in (("kozel_1", "holba_1"), ("zubr_1", "kozel_1"), ("zubr_2", "IMG_0001")):
        data.rename(old, new)
    assert data.describe() == 0 and "Updated 3 " in data.said and "gone" not in data.said
    assert data.levels() == 0 and "Dropped" not in data.said
    assert {name: (row["brand"], texts(row)) for name, row in data.by_name().items()} == {
        "holba_1": ("Holba", texts(before["kozel_1"])),
        "kozel_1": ("Kozel", texts(before["zubr_1"])),
        "kozel_2": ("Kozel", texts(before["kozel_2"])),
        "IMG_0001": ("Zubr", texts(before["zubr_2"])),
    }


def test_a_brand_corrected_in_the_rows_outlives_a_new_number(data):
    data.edit(data.rows, brand="Holba")
    data.rename("kozel_1", "kozel_9")
    assert data.update() == (0, 0) and data.by_name()["kozel_9"]["brand"] == "Holba"


@pytest.mark.slow
def test_a_corrected_label_is_free_and_an_unlisted_row_stays_until_pruned(data):
    labels = data.labels(kozel_1="Holba", kozel_2="Kozel", zubr_1="Zubr")
    assert data.describe(*labels) == 0 and "Kept 1 rows whose photo is gone" in data.said
    assert "Updated 1 " in data.said
    assert data.levels() == 0 and len(data.by_name()) == 4
    assert data.by_name()["kozel_1"]["brand"] == "Holba"
    assert data.update(*labels, "--prune") == (0, 0) and "zubr_2" not in data.by_name()
    assert ("Dropped 1 rows" in data.said) == (data.out != data.rows)


@pytest.mark.parametrize("listed", [False, True])
def test_a_deleted_photo_keeps_its_row_until_pruned(data, listed):
    labels = data.labels(**{name: name[:-2] for name in data.by_name()}) if listed else ()
    (data.photos / "zubr_1.png").unlink()
    assert data.describe(*labels) == 0 and "photos/zubr_1.png. --prune" in data.said
    assert data.describe(*labels, "--prune") == 0 and "Dropped 1 rows" in data.said
    assert data.levels() == 0 and list(data.by_name()) == ["kozel_1", "kozel_2", "zubr_2"]


@pytest.mark.slow
def test_a_new_or_replaced_photo_is_paid_for_and_a_copy_is_not(data):
    data.add("holba_1")
    data.add("kozel_1")
    shutil.copy(data.photos / "zubr_1.png", data.photos / "zubr_3.png")
    assert data.update() == (2, 4) and len({row["id"] for row in read_jsonl(data.out)}) == 7
    assert data.update("--prune") == (0, 0) and len(read_jsonl(data.out)) == 6
    assert texts(data.by_name()["zubr_3"]) == texts(data.by_name()["zubr_1"])


def test_pruning_spares_other_folders_and_rows_without_a_photo(data, tmp_path):
    write_jsonl(data.rows, [*read_jsonl(data.rows), {"brand": "Holba", "description": "Mine."}])
    data.photos = tmp_path / "more"
    data.photos.mkdir()
    data.add("holba_1")
    assert data.describe("--prune") == 1 and len(read_jsonl(data.rows)) == 6


def test_an_edited_description_gets_new_levels_and_edited_levels_stay(data):
    before = data.by_name()["kozel_1"]
    data.edit(data.rows, description="b " * 40)
    assert data.levels() == 2 and not set(texts(before)) & set(texts(data.by_name()["kozel_1"]))
    data.edit(data.out, description_short="c " * 20 + "c")
    assert data.levels() == 0 and data.by_name()["kozel_1"]["description_short"][0] == "c"


@pytest.mark.slow
def test_another_model_is_reported_and_asked_only_with_redo(data):
    data.edit(data.rows, note="mine")
    for command, calls in ((data.levels, 8), (data.describe, 4)):
        assert command(model="new") == 0
        assert "Kept 4 rows written by old. --redo asks new" in data.said
        assert command("--redo", model="new") == calls
        assert command("--redo", model="new") == command(model="new") == 0
        assert "--redo" not in data.said
    assert data.levels(model="new") == 8
    rows = read_jsonl(data.out)
    assert len(rows) == 4 and rows[0]["note"] == "mine"
    assert all(text.startswith("new") for row in rows for text in texts(row))


def test_levels_redone_into_another_file_are_not_undone_by_the_input(data, tmp_path):
    data.rows, data.out = data.out, tmp_path / "third.jsonl"
    assert data.levels("--redo", model="new") == 8 and data.levels(model="new") == 0
    assert all(row["description_brief"].startswith("new") for row in read_jsonl(data.out))


@pytest.mark.parametrize("code", [402, 500])
@pytest.mark.parametrize(("name", "calls"), [("describe", 4), ("levels", 8)])
def test_a_redo_that_fails_loses_no_row_and_no_reply(data, server, name, calls, code):
    command, paid = getattr(data, name), len(server.requests) + 3
    server.respond = lambda r: (
        data.respond(r) if len(server.requests) <= paid else failure(code, "")
    )
    command("--redo", model="new", status=2 if code == 402 else 1)
    assert len(read_jsonl(data.rows)) == len(read_jsonl(data.out)) == 4
    assert all(texts(row) for row in read_jsonl(data.out)[3 * (name == "describe") :])
    server.respond = data.respond
    assert command("--redo", model="new") == calls - 3


@pytest.mark.slow
def test_released_files_gain_hashes_and_an_earlier_rename_counts_as_gone(data):
    as_released(data)
    data.rename("kozel_1", "kozel_7")
    assert data.describe() == 1 and "Kept 1 rows whose photo is gone" in data.said
    assert data.levels() == 2 and "4 rows written by an unrecorded writer" in data.said
    data.rename("zubr_1", "zubr_7")
    assert data.update("--prune") == (0, 0)
    assert [len(row["image_sha256"]) for row in read_jsonl(data.out)] == [64] * 4
    assert data.levels("--redo") == 6


def test_levels_does_not_mirror_over_another_dataset(data, tmp_path):
    other = [{"brand": "Holba", "description": "A b c.", "description_short": "A b."}]
    unlevelled = [{"id": r["id"], "description": "A."} for r in [*read_jsonl(data.rows), {"id": 1}]]
    data.out = tmp_path / "other.jsonl"
    for rows in (other, unlevelled):
        write_jsonl(data.out, rows)
        assert data.levels(status=2) == 0 and read_jsonl(data.out) == rows
