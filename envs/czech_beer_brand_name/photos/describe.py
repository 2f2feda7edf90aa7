"""From photos to dataset rows."""

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path

from czech_beer_brand_name.mentions import says_something
from czech_beer_brand_name.photos.names import brand_from_name
from czech_beer_brand_name.photos.outcome import Masker, Outcome, warn_of_other_models
from czech_beer_brand_name.photos.pairing import CONTENT, Record, orphans, pair, place
from czech_beer_brand_name.photos.sources import FROM_FILE_NAME, Photo
from czech_beer_brand_name.photos.stamps import STAMP, drop_levels
from czech_beer_brand_name.photos.vision import describe_photo
from czech_beer_brand_name.rows import LEVEL_COLUMNS
from guessgym.clients.api import CallError, Chat, ServiceError, run_concurrently
from guessgym.data.labels import label_key
from guessgym.data.photos import path_key
from guessgym.data.splits import grouped
from guessgym.errors import InputError, first_few, warn
from guessgym.files import Journal, json_line, sole_writer, write_atomically
from guessgym.terminal import progress_bar

_TEMPERATURES = (0.0, 0.7, 0.7)  # asked greedily again, a model would give the same reply
_DESCRIBING = (*LEVEL_COLUMNS.values(), STAMP)
_CORRECTED = ("image_path", "brand", "aliases")
_SOURCE = re.compile(r"photo: (?P<name>.*), described by (?P<model>.*)")


class Describer:
    """Brings `out` up to date with the photos. Each reply is saved as it arrives."""

    def __init__(
        self, folder: Path, photos: list[Photo], out: Path, masking: bool, outcome: Outcome
    ) -> None:
        self._folder, self._photos, self._out = folder, photos, out
        self._masking, self._outcome = masking, outcome
        self._journal = Journal(out)

    def run(self, chat: Chat, max_tokens: int, redo: bool, prune: bool) -> None:
        with sole_writer(self._out), progress_bar() as progress:
            self._recall()
            waiting = self._waiting(chat.model, redo)
            copies = grouped(waiting, _subject)
            done = (p for p in set(self._photos) - set(waiting) if p.content)
            paid = {_subject(photo): self._paired[photo.path] for photo in done}
            bar = progress.add_task("Describing", total=len(copies))

            async def describe(same: list[Photo]) -> None:
                try:
                    text = paid.get(_subject(same[0])) or await self._ask(chat, same[0], max_tokens)
                except ServiceError:
                    raise
                except (InputError, CallError) as error:
                    where = "" if isinstance(error, InputError) else f"{same[0].path}: "
                    self._outcome.failures += [f"{where}{error}"] * len(same)
                else:
                    for photo in same:
                        self._store(photo, text)
                progress.advance(bar)

            run_concurrently(chat, copies, describe)
            self._tidy(prune)

    def _recall(self) -> None:
        """Apply what was renamed or relabelled since the rows were written."""
        self._rows = self._journal.read()
        if any("description" not in row for row in self._rows):
            raise InputError(f"{self._out} holds rows without a description. Choose another --out.")
        self._paired = pair(self._photos, self._rows, self._out.parent)
        self._photos = [_labelled(photo, self._paired.get(photo.path)) for photo in self._photos]
        names = ((photo.brand, photo.aliases, photo.name) for photo in self._photos if photo.brand)
        self._masked = Masker(names, self._outcome, self._masking)
        for photo in self._photos:
            if row := self._paired.get(photo.path):
                before = dict(row)
                self._follow(row, photo)
                self._outcome.updated += any(row.get(n) != before.get(n) for n in _CORRECTED)
        self._save()

    def _follow(self, row: Record, photo: Photo) -> None:
        if path_key(place(row, self._out.parent)) != path_key(photo.path):
            row.update(self._whereabouts(photo, row))
        if photo.brand_method != FROM_FILE_NAME or photo.brand != row.get("brand", ""):
            row.update(_label(photo))
            for column in LEVEL_COLUMNS.values():
                if row.get(column):
                    row[column] = self._masked(row[column], photo.brand)

    def _waiting(self, model: str, redo: bool) -> list[Photo]:
        rows = ((p.path, self._paired.get(p.path, {})) for p in self._photos if p.content)
        others = {
            path: by for path, row in rows if (by := _source(row, "model")) not in ("", model)
        }
        if not redo:
            warn_of_other_models(list(others.values()), model)
        waiting = [
            p for p in self._photos if p.path not in self._paired or (redo and p.path in others)
        ]
        self._outcome.kept = len(self._photos) - len(waiting)
        return waiting

    async def _ask(self, chat: Chat, photo: Photo, max_tokens: int) -> Record:
        if not photo.brand:
            raise InputError(f"{photo.path}: its name gives no brand. Use --labels-jsonl.")
        for temperature in _TEMPERATURES:
            reply = await describe_photo(chat, photo.path, max_tokens, temperature)
            if says_something(text := self._masked(reply, photo.brand)):
                return {"description": text, "source": _credit(photo, chat.model)}
        raise CallError("the model only named the brand")

    def _store(self, photo: Photo, described: Record) -> None:
        texts = {name: described[name] for name in _DESCRIBING if name in described}
        texts |= self._whereabouts(photo, described) | {"label_method": "model-labelled"}
        if row := self._paired.get(photo.path):
            drop_levels(row)
            row.update(texts)
            self._save()
        else:
            name = hashlib.sha256(os.fsencode(texts["image_path"] + photo.content)).hexdigest()[:12]
            row = self._paired[photo.path] = {"id": name, **_label(photo), **texts}
            self._rows.append(row)
            self._journal.append(row)
        self._outcome.written += 1

    def _whereabouts(self, photo: Photo, described: Record) -> Record:
        path = Path(os.path.relpath(photo.path.resolve(), self._out.parent.resolve())).as_posix()
        model = _source(described, "model")
        source = {"source": _credit(photo, model)} if model else {}
        return {"image_path": path, CONTENT: photo.content, **source}

    def _tidy(self, prune: bool) -> None:
        gone = orphans(self._rows, self._paired, self._out.parent, self._folder)
        if prune:
            dropped = set(map(id, gone))
            self._rows = [row for row in self._rows if id(row) not in dropped]
            self._outcome.dropped = len(gone)
        elif gone:
            warn(
                f"Kept {len(gone)} rows whose photo is gone or has left the labels file: "
                f"{first_few((row['image_path'] for row in gone), 3)}. --prune drops them."
            )
        # A split depends on row order, which must not depend on timing.
        order = {id(self._paired.get(photo.path)): n for n, photo in enumerate(self._photos)}
        self._rows.sort(key=lambda row: order.get(id(row), -1))
        self._save()

    def _save(self) -> None:
        if self._rows != self._journal.read():
            write_atomically(self._out, "".join(map(json_line, self._rows)))


def _labelled(photo: Photo, row: Record | None) -> Photo:
    """A file's name overrules its row, which may be corrected, only by naming another brand now."""
    if not row or not row.get("brand") or photo.brand_method != FROM_FILE_NAME:
        return photo
    name = _source(row, "name") or photo.name
    if photo.brand and label_key(photo.brand) != label_key(brand_from_name(name)):
        return photo
    aliases = row["aliases"] if isinstance(row.get("aliases"), list) else ()
    return replace(photo, brand=row["brand"], aliases=tuple(aliases))


def _subject(photo: Photo) -> tuple[object, str]:
    """Equal for photos that can share a description. The brand decides what it has masked."""
    return photo.content or photo.path, photo.brand


def _label(photo: Photo) -> Record:
    method = photo.brand_method
    return {"brand": photo.brand, "aliases": list(photo.aliases), "brand_label_method": method}


def _credit(photo: Photo, model: str) -> str:
    return f"photo: {photo.name}, described by {model}"


def _source(row: Record, part: str) -> str:
    found = _SOURCE.fullmatch(str(row.get("source")))
    return found[part] if found else ""
