"""Adding ever shorter descriptions to dataset rows."""

import os
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from czech_beer_brand_name.mentions import says_something
from czech_beer_brand_name.photos import stamps
from czech_beer_brand_name.photos.outcome import Masker, Outcome, warn_of_other_models
from czech_beer_brand_name.photos.vision import plain_text
from czech_beer_brand_name.rows import LEVEL_COLUMNS
from guessgym.clients.api import CallError, Chat, run_concurrently
from guessgym.data.tables import Row, column_key, read_table
from guessgym.errors import InputError
from guessgym.files import Journal, json_line, sole_writer, write_atomically
from guessgym.terminal import progress_bar

_WORD_TARGETS = {"description_short": 20, "description_brief": 10, "description_minimal": 4}
_LAST = "description_minimal"
_SECONDS_BETWEEN_SAVES = 1
_REQUEST = (
    "Rewrite this description of a beer bottle in at most {words} words. Keep what would best tell "
    "it from other bottles. Name no brand, and reply with the new description only.\n\n{text}"
)


@dataclass
class _Entry:
    row: Row
    record: dict[str, Any]
    given: dict[str, str]  # the levels that the input has
    saved: bool  # whether it belongs in the output yet
    anew: bool = False  # whether the levels that it has are to be replaced


class LevelWriter:
    """Each reply goes to a journal beside `out` at once, and `out` is only ever replaced whole."""

    def __init__(
        self, source: Path, out: Path, levels: int, masking: bool, outcome: Outcome
    ) -> None:
        rows = read_table(source, ["brand", "description"])
        self._in_place = out.exists() and out.samefile(source)
        self._out, self._outcome = out, outcome
        self._columns = stamps.SHORTER_COLUMNS[: levels - 1]
        names = ((row.required("brand"), row.items("aliases"), row.where) for row in rows)
        self._masked = Masker(names, outcome, masking)
        records = ((row, self._record(row, source)) for row in rows)
        self._entries = [_Entry(row, r, stamps.levels_of(r), self._in_place) for row, r in records]
        self._journal = Journal(out.with_name(f".{out.name}.progress"))
        self._known: dict[tuple[str, str, str], str] = {}  # by brand, column and longer text
        self._last_save = 0.0

    def run(self, chat: Chat, max_tokens: int, attempts: int, redo: bool) -> None:
        with sole_writer(self._out), progress_bar() as progress:
            self._recall(chat.model)
            self._choose_anew(chat.model, redo)
            bar = progress.add_task("Shortening", total=len(self._entries))

            async def work(entry: _Entry) -> None:
                try:
                    await self._fill(entry, chat, max_tokens, attempts)
                except CallError as error:
                    self._outcome.failures.append(f"{entry.row.where}: {error}")
                entry.saved = True
                if time.monotonic() - self._last_save > _SECONDS_BETWEEN_SAVES:
                    self._save()
                progress.advance(bar)

            try:
                run_concurrently(chat, self._entries, work)
            finally:
                self._save()
            if not self._outcome.failures:  # else it holds the levels that a failed row did get
                self._journal.path.unlink(missing_ok=True)

    def _record(self, row: Row, source: Path) -> dict[str, Any]:
        ours = ("brand", "aliases", "image_path", *LEVEL_COLUMNS.values())
        record = {
            column_key(name) if column_key(name) in ours else name: row.value(name)
            for name in row.written
        }
        row.required("description")
        for column in LEVEL_COLUMNS.values():
            if text := row.text(column):
                record[column] = self._masked(text, row.text("brand"))
        if "aliases" in record:
            record["aliases"] = row.items("aliases")
        here, there = source.parent.resolve(), self._out.parent.resolve()
        if (
            (image := row.text("image_path"))
            and here != there
            and not Path(image).is_absolute()
            and "://" not in image
        ):
            record["image_path"] = Path(
                os.path.relpath(here / row.value("image_path"), there)
            ).as_posix()
        return record

    def _recall(self, model: str) -> None:
        """Take over what an earlier run paid for."""
        earlier = [] if self._in_place else Journal(self._out).read()
        by_text = {_text(record): record for record in earlier if stamps.levels_of(record)}
        by_row = {(_identity(record), _text(record)): record for record in earlier}
        for entry in self._entries:
            text = _text(entry.record)
            if record := by_row.get((_identity(entry.record), text)) or by_text.get(text):
                self._take_over(entry, record)
        now = Counter(_identity(entry.record) for entry in self._entries)
        dropped = (Counter(map(_identity, earlier)) - now).total()
        related = dropped < len(earlier) or any(entry.saved for entry in self._entries)
        if dropped and not (related and by_text):
            raise InputError(
                f"{self._out} holds rows that the input lacks, and was not made from it by this "
                "command. Choose another --out."
            )
        self._outcome.dropped = dropped
        for reply in self._journal.read():
            if reply.get("model", model) == model:
                self._known[reply["brand"], reply["column"], reply["longer"]] = reply["text"]

    def _take_over(self, entry: _Entry, earlier: dict[str, Any]) -> None:
        """The input's own levels win, unless those of `earlier` were written instead of them."""
        record, paid = entry.record, stamps.levels_of(earlier)
        own = {} if stamps.replaces(earlier, entry.given) else entry.given
        for column, text in paid.items():
            record[column] = own.get(column) or self._masked(text, entry.row.text("brand"))
        if stamps.STAMP in earlier and own.items() <= paid.items():
            record[stamps.STAMP] = earlier[stamps.STAMP]
        entry.saved = True

    def _choose_anew(self, model: str, redo: bool) -> None:
        others = []
        for entry in self._entries:
            entry.anew = stamps.is_outdated(entry.record)
            writer = stamps.writer_of(entry.record)
            if stamps.levels_of(entry.record) and writer != model and not entry.anew:
                entry.anew = redo
                others.append(writer)
        if not redo:
            warn_of_other_models(others, model)

    async def _fill(self, entry: _Entry, chat: Chat, max_tokens: int, attempts: int) -> None:
        """The row changes only once it has all its levels, so a failure leaves the old ones."""
        record, brand = entry.record, entry.row.text("brand")
        before = stamps.levels_of(record)
        columns = list(_WORD_TARGETS) if entry.anew and _LAST in before else self._columns
        kept, new = ({} if entry.anew else before), {}
        longer = record["description"]
        for position, column in enumerate(columns):
            if not _is_shorter(kept.get(column, ""), longer):
                key = (brand, column, longer)
                if key not in self._known:
                    least = len(columns) - position  # a word for each level to come
                    text = await self._shorten(chat, *key, least, max_tokens, attempts)
                    reply = {"brand": brand, "column": column, "longer": longer, "text": text}
                    self._journal.append({**reply, "model": chat.model})
                    self._known[key] = text
                new[column] = self._known[key]
            longer = new.get(column) or kept[column]
        writers = stamps.writer_of(record).split(" and ") if kept.keys() - new.keys() else []
        record.update(new)
        model = " and ".join(dict.fromkeys(writers + [chat.model] * bool(new)))
        stamps.stamp(record, model, entry.given if entry.anew and not self._in_place else {})
        self._outcome.written += bool(new)
        self._outcome.kept += not new

    async def _shorten(
        self,
        chat: Chat,
        brand: str,
        column: str,
        longer: str,
        least: int,
        max_tokens: int,
        attempts: int,
    ) -> str:
        target = max(min(_WORD_TARGETS[column], len(longer.split()) * 2 // 3), least)
        if len(longer.split()) <= least:
            raise CallError(f"{longer!r} is too short to give a {column}; lengthen or remove it")

        def usable(text: str) -> bool:
            fits = least <= len(text.split()) <= 2 * target
            return fits and _is_shorter(text, longer) and says_something(text)

        request = [{"role": "user", "content": _REQUEST.format(words=target, text=longer)}]
        for attempt in range(attempts):
            completion = await chat.complete(request, max_tokens, 0.7 if attempt else 0.0)
            text = self._masked(plain_text(completion).strip('"“” '), brand)
            if usable(text):
                return text
        for source in (text, longer):
            for words in range(target, 0, -1):
                if usable(cut := " ".join(source.split()[:words]).rstrip(",;:")):
                    self._outcome.cut += 1
                    return cut
        raise CallError(f"the model gave no {column} shorter than {longer!r}")

    def _save(self) -> None:
        if lines := [json_line(entry.record) for entry in self._entries if entry.saved]:
            write_atomically(self._out, "".join(lines))
        self._last_save = time.monotonic()


def _identity(record: dict[str, Any]) -> str:
    return str(record.get("id") or record.get("image_path") or _text(record))


def _text(record: dict[str, Any]) -> str:
    return str(record.get("description"))


def _is_shorter(text: str, longer: str) -> bool:
    return 0 < len(text.split()) < len(longer.split()) and len(text) < len(longer)
