"""Time and memory of making the beer environment from files of 10,000 and 100,000 rows."""

import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gymnasium
import psutil

from czech_beer_brand_name.task import STARTER_SET
from guessgym.terminal import print_table


def write_files(folder: Path, count: int) -> None:
    """Write `count` beer rows in each format."""
    import pandas  # Only this process needs it, and the others' memory is measured.

    table = pandas.read_json(STARTER_SET, lines=True).sample(count, replace=True, random_state=0)
    table["aliases"] = table["aliases"].str.join("; ")
    table.to_json(folder / "rows.jsonl", orient="records", lines=True, force_ascii=False)
    table.to_csv(folder / "rows.csv", index=False)
    table.to_parquet(folder / "rows.parquet", index=False)


def load(path: Path) -> list[str]:
    """Make the env, and return the cells of its seconds and of the megabytes that it added."""
    before = psutil.Process().memory_info().rss
    started = time.perf_counter()
    gymnasium.make("CzechBeer-v0", dataset_path=path)
    seconds = time.perf_counter() - started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
    return [f"{seconds:.2f}", f"{(peak - before) / 2**20:.0f}"]


def main() -> None:
    """Load each file in a new process."""
    rows = []
    context = multiprocessing.get_context("spawn")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh_process,
    ):
        for count in (10_000, 100_000):
            fresh_process.submit(write_files, Path(folder), count).result()
            for path in sorted(Path(folder).iterdir()):
                rows.append([path.suffix, f"{count:,}", *fresh_process.submit(load, path).result()])
    print_table("Loading beer rows", ["format", "rows", "seconds", "added MB"], rows)


if __name__ == "__main__":
    main()
