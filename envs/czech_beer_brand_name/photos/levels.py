"""Add ever shorter descriptions, called levels, to dataset rows."""

import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from czech_beer_brand_name.photos import stamps
from czech_beer_brand_name.photos.outcome import Masker, Outcome, warn_of_other_models
from czech_beer_brand_name.photos.records import Record, relative_image_path, write_records
from czech_beer_brand_name.photos.shortening import WORD_TARGETS, Shortener, is_shorter
from czech_beer_brand_name.rows import LEVEL_COLUMNS
from guessgym.clients.api import CallError, Chat, run_concurrently
from guessgym.data.tables import Row, column_key, read_table
from guessgym.errors import InputError
from guessgym.files import Journal, sole_writer
from guessgym.terminal import progress_bar

_OUR_COLUMNS = ("brand", "aliases", "image_path", *LEVEL_COLUMNS.values())
_SHORTEST_COLUMN = "description_minimal"
_SECONDS_BETWEEN_SAVES = 1


@dataclass
class _Entry:
    """A row of the input, and the row of the output that is made from it."""

    row: Row
    record: Record
    input_levels: dict[str, str]
    in_output: bool  # whether it belongs in the output yet
    rewrite: bool = False  # whether the levels that it has are to be replaced


class LevelWriter:
    """Writes the rows of `source` to `out`, each with `levels` descriptions.

    Each reply goes to a journal beside `out` at once, and `out` is only ever replaced whole.
    """

    def __init__(
        self,
        source: Path,
        out: Path,
        levels: int,
        masking: bool,
        outcome: Outcome,
        encoding: str | None = None,
    ) -> None:
        rows = read_table(source, ["brand", "description"], encoding=encoding)
        self._source = source
        self._out = out
        self._in_place = out.exists() and out.samefile(source)
        self._outcome = outcome
        self._columns = stamps.SHORTER_COLUMNS[: levels - 1]
        names = [(row.required("brand"), row.items("aliases"), row.where) for row in rows]
        self._masker = Masker(names, outcome, masking)
        self._entries = []
        for row in rows:
            record = self._record(row)
            self._entries.append(_Entry(row, record, stamps.levels_of(record), self._in_place))
        self._last_save = 0.0

    def run(self, chat: Chat, max_tokens: int, attempts: int, redo: bool) -> None:
        """Write the levels that are missing or outdated, with up to `attempts` calls for each.

        With `redo`, also write again those that another model wrote.
        """
        with sole_writer(self._out):
            if not self._in_place:
                self._reuse_earlier_output()
            self._choose_rewrites(chat.model, redo)
            journal = Journal(self._out.with_name(f".{self._out.name}.progress"))
            shortener = Shortener(chat, max_tokens, attempts, self._masker, journal, self._outcome)
            try:
                self._fill_all(chat, shortener)
            finally:
                self._save()
            if not self._outcome.failures:  # else it holds the levels that a failed row did get
                journal.path.unlink(missing_ok=True)

    def _record(self, row: Row) -> Record:
        """Return the row as it is to be written: with our columns' names, and its brand masked."""
        record = {}
        for name in row.written:
            key = column_key(name)
            record[key if key in _OUR_COLUMNS else name] = row.value(name)
        row.required("description")
        for column in LEVEL_COLUMNS.values():
            text = row.text(column)
            if text:
                record[column] = self._masker.mask(text, row.text("brand"))
        if "aliases" in record:
            record["aliases"] = row.items("aliases")

        source_folder = self._source.parent.resolve()
        out_folder = self._out.parent.resolve()
        if source_folder != out_folder and _is_relative_path(row.text("image_path")):
            photo = source_folder / row.value("image_path")
            record["image_path"] = relative_image_path(photo, out_folder)
        return record

    def _reuse_earlier_output(self) -> None:
        """Take over the levels that an earlier run paid for, and refuse a file of other rows."""
        earlier = Journal(self._out).read()
        by_text = {_description(record): record for record in earlier if stamps.levels_of(record)}
        by_row = {(_identity(record), _description(record)): record for record in earlier}
        for entry in self._entries:
            text = _description(entry.record)
            record = by_row.get((_identity(entry.record), text)) or by_text.get(text)
            if record:
                self._take_over(entry, record)

        earlier_rows = Counter(map(_identity, earlier))
        input_rows = Counter(_identity(entry.record) for entry in self._entries)
        dropped = (earlier_rows - input_rows).total()
        shares_rows = dropped < len(earlier) or any(entry.in_output for entry in self._entries)
        has_levels = bool(by_text)
        if dropped and not (shares_rows and has_levels):
            raise InputError(
                f"{self._out} holds rows that the input lacks, and was not made from it by this "
                "command. Choose another --out."
            )
        self._outcome.dropped = dropped

    def _take_over(self, entry: _Entry, earlier: Record) -> None:
        """Copy the levels of `earlier`. The input's own win, unless these replaced them."""
        paid_for = stamps.levels_of(earlier)
        own = {} if stamps.replaces(earlier, entry.input_levels) else entry.input_levels
        brand = entry.row.text("brand")
        for column, text in paid_for.items():
            entry.record[column] = own.get(column) or self._masker.mask(text, brand)
        if stamps.STAMP in earlier and own.items() <= paid_for.items():
            entry.record[stamps.STAMP] = earlier[stamps.STAMP]
        entry.in_output = True

    def _choose_rewrites(self, model: str, redo: bool) -> None:
        other_writers = []
        for entry in self._entries:
            writer = stamps.writer_of(entry.record)
            if stamps.is_outdated(entry.record):
                entry.rewrite = True
            elif stamps.levels_of(entry.record) and writer != model:
                entry.rewrite = redo
                other_writers.append(writer)
        if not redo:
            warn_of_other_models(other_writers, model)

    def _fill_all(self, chat: Chat, shortener: Shortener) -> None:
        with progress_bar() as progress:
            bar = progress.add_task("Shortening", total=len(self._entries))

            async def work(entry: _Entry) -> None:
                try:
                    await self._fill(entry, shortener)
                except CallError as error:
                    self._outcome.failures.append(f"{entry.row.where}: {error}")
                entry.in_output = True
                if time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES:
                    self._save()
                progress.advance(bar)

            run_concurrently(chat, self._entries, work)

    async def _fill(self, entry: _Entry, shortener: Shortener) -> None:
        """Give a row its levels. It changes only once it has all, so a failure loses nothing."""
        kept = stamps.levels_of(entry.record)
        columns = self._columns
        if entry.rewrite:
            if _SHORTEST_COLUMN in kept:  # it would be left outdated
                columns = list(WORD_TARGETS)
            kept = {}

        new = {}
        brand = entry.row.text("brand")
        longer = entry.record["description"]
        for position, column in enumerate(columns):
            if not is_shorter(kept.get(column, ""), longer):
                fewest_words = len(columns) - position  # a word for each level to come
                new[column] = await shortener.shorten(brand, column, longer, fewest_words)
            longer = new.get(column) or kept[column]

        writers = []
        if kept.keys() - new.keys():
            writers += stamps.writer_of(entry.record).split(" and ")
        if new:
            writers.append(shortener.model)
            self._outcome.written += 1
        else:
            self._outcome.kept += 1
        entry.record.update(new)
        replaced = entry.input_levels if entry.rewrite and not self._in_place else {}
        stamps.stamp(entry.record, " and ".join(dict.fromkeys(writers)), replaced)

    def _save(self) -> None:
        records = [entry.record for entry in self._entries if entry.in_output]
        if records:
            write_records(self._out, records)
        self._last_save = time.monotonic()


def _is_relative_path(image: str) -> bool:
    return bool(image) and not Path(image).is_absolute() and "://" not in image


def _identity(record: Record) -> str:
    """Return what tells a row from the others, from one run to the next."""
    return str(record.get("id") or record.get("image_path") or _description(record))


def _description(record: Record) -> str:
    return str(record.get("description"))
