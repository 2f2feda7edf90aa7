"""The cache of night-light features never changes a result."""

import pytest
from PIL import Image

from finalyser_nighttime_lights.features import measure_all
from guessgym import DataWarning


@pytest.fixture
def image(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    path = tmp_path / "AAA_2000.png"
    Image.new("L", (2, 2), 5).save(path)
    return path


def test_a_changed_image_is_measured_again(image):
    assert measure_all([image])[image].total_light == 20
    Image.new("L", (30, 20), 1).save(image)
    assert measure_all([image])[image].total_light == 600


def test_an_unreadable_image_is_skipped_each_time(image):
    broken = image.with_name("BBB_2000.png")
    broken.write_text("no image")
    for _ in range(2):
        with pytest.warns(DataWarning, match="Skipped 1 unreadable images: BBB_2000.png"):
            assert list(measure_all([image, broken])) == [image]


def test_an_unusable_cache_loses_no_image(image, tmp_path):
    (tmp_path / "cache").write_text("a file, where a folder should be")
    with pytest.warns(DataWarning, match="not cached"):
        assert measure_all([image])[image].total_light == 20
