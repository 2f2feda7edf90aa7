"""Turn photos into dataset rows, by having a vision model describe each."""

import hashlib
import os
import re
from dataclasses import replace
from pathlib import Path

from czech_beer_brand_name.mentions import says_something
from czech_beer_brand_name.photos.names import brand_from_name
from czech_beer_brand_name.photos.outcome import Masker, Outcome, warn_of_other_models
from czech_beer_brand_name.photos.pairing import HASH_COLUMN, orphans, pair, photo_path
from czech_beer_brand_name.photos.records import Record, relative_image_path, write_records
from czech_beer_brand_name.photos.sources import FROM_FILE_NAME, Photo
from czech_beer_brand_name.photos.stamps import STAMP, drop_levels
from czech_beer_brand_name.photos.vision import describe_photo
from czech_beer_brand_name.rows import LEVEL_COLUMNS
from guessgym.clients.api import CallError, Chat, ServiceError, run_concurrently
from guessgym.data.labels import label_key
from guessgym.data.photos import path_key
from guessgym.data.splits import grouped
from guessgym.errors import InputError, first_few, warn
from guessgym.files import Journal, sole_writer
from guessgym.terminal import progress_bar

_TEMPERATURES = (0.0, 0.7, 0.7)  # asked greedily again, a model would give the same reply
_DESCRIPTION_COLUMNS = (*LEVEL_COLUMNS.values(), STAMP)
_CORRECTABLE_COLUMNS = ("image_path", "brand", "aliases")
_SOURCE = re.compile(r"photo: (?P<name>.*), described by (?P<model>.*)")


class Describer:
    """Brings the dataset in `out` up to date with the photos, and saves each reply as it comes."""

    def __init__(
        self, folder: Path, photos: list[Photo], out: Path, masking: bool, outcome: Outcome
    ) -> None:
        self._folder = folder
        self._photos = photos
        self._out = out
        self._masking = masking
        self._outcome = outcome
        self._journal = Journal(out)
        self._rows: list[Record] = []
        self._row_of: dict[Path, Record] = {}  # by the path of its photo

    def run(self, chat: Chat, max_tokens: int, redo: bool, prune: bool) -> None:
        """Describe the photos that have no row yet.

        With `redo`, also describe those that another model described. With `prune`, drop the rows
        whose photo is gone.
        """
        with sole_writer(self._out):
            self._read_earlier_rows()
            self._follow_renames_and_labels()
            waiting = self._photos_to_describe(chat.model, redo)
            self._describe_all(waiting, chat, max_tokens)
            self._handle_orphans(prune)
            self._sort_rows()
            self._save()

    def _read_earlier_rows(self) -> None:
        """Pair the rows in `out` with their photos, which may take a corrected brand from them."""
        self._rows = self._journal.read()
        if any("description" not in row for row in self._rows):
            raise InputError(f"{self._out} holds rows without a description. Choose another --out.")
        self._row_of = pair(self._photos, self._rows, self._out.parent)
        self._photos = [_labelled(photo, self._row_of.get(photo.path)) for photo in self._photos]
        names = [(photo.brand, photo.aliases, photo.name) for photo in self._photos if photo.brand]
        self._masker = Masker(names, self._outcome, self._masking)

    def _follow_renames_and_labels(self) -> None:
        """Update the rows whose photo was renamed or relabelled since they were written."""
        for photo in self._photos:
            row = self._row_of.get(photo.path)
            if not row:
                continue
            before = dict(row)
            self._update_row(row, photo)
            if any(row.get(column) != before.get(column) for column in _CORRECTABLE_COLUMNS):
                self._outcome.updated += 1
        self._save()

    def _update_row(self, row: Record, photo: Photo) -> None:
        if path_key(photo_path(row, self._out.parent)) != path_key(photo.path):
            row.update(self._location_columns(photo, row))
        if photo.brand_method != FROM_FILE_NAME or photo.brand != row.get("brand", ""):
            row.update(_label_columns(photo))
            for column in LEVEL_COLUMNS.values():
                if row.get(column):
                    row[column] = self._masker.mask(row[column], photo.brand)

    def _photos_to_describe(self, model: str, redo: bool) -> list[Photo]:
        waiting = []
        other_models = []
        for photo in self._photos:
            if photo.path not in self._row_of:
                waiting.append(photo)
                continue
            writer = _source_part(self._row_of[photo.path], "model")
            if photo.content and writer not in ("", model):
                other_models.append(writer)
                if redo:
                    waiting.append(photo)
        if not redo:
            warn_of_other_models(other_models, model)
        self._outcome.kept = len(self._photos) - len(waiting)
        return waiting

    def _describe_all(self, waiting: list[Photo], chat: Chat, max_tokens: int) -> None:
        """Give each waiting photo a row. Copies of one photo are paid for only once."""
        finished = set(self._photos) - set(waiting)
        paid_for = {
            _copy_key(photo): self._row_of[photo.path]
            for photo in self._photos
            if photo in finished and photo.content
        }
        groups = grouped(waiting, _copy_key)
        with progress_bar() as progress:
            bar = progress.add_task("Describing", total=len(groups))

            async def describe(copies: list[Photo]) -> None:
                first = copies[0]
                try:
                    described = paid_for.get(_copy_key(first))
                    if not described:
                        described = await self._ask(chat, first, max_tokens)
                except ServiceError:
                    raise
                except InputError as error:  # it names the photo itself
                    self._outcome.failures += [str(error)] * len(copies)
                except CallError as error:
                    self._outcome.failures += [f"{first.path}: {error}"] * len(copies)
                else:
                    for photo in copies:
                        self._store(photo, described)
                progress.advance(bar)

            run_concurrently(chat, groups, describe)

    async def _ask(self, chat: Chat, photo: Photo, max_tokens: int) -> Record:
        """Return a new description of the photo, and its source, as columns of a row."""
        if not photo.brand:
            raise InputError(f"{photo.path}: its name gives no brand. Use --labels-jsonl.")
        for temperature in _TEMPERATURES:
            reply = await describe_photo(chat, photo.path, max_tokens, temperature)
            text = self._masker.mask(reply, photo.brand)
            if says_something(text):
                return {"description": text, "source": _source(photo, chat.model)}
        raise CallError("the model only named the brand")

    def _store(self, photo: Photo, described: Record) -> None:
        """Save the descriptions in `described` to the photo's row, which may be a new one."""
        columns = {name: described[name] for name in _DESCRIPTION_COLUMNS if name in described}
        columns |= self._location_columns(photo, described)
        columns["label_method"] = "model-labelled"
        row = self._row_of.get(photo.path)
        if row:
            drop_levels(row)
            row.update(columns)
            self._save()
        else:
            digest = hashlib.sha256(os.fsencode(columns["image_path"] + photo.content))
            row = {"id": digest.hexdigest()[:12], **_label_columns(photo), **columns}
            self._row_of[photo.path] = row
            self._rows.append(row)
            self._journal.append(row)
        self._outcome.written += 1

    def _location_columns(self, photo: Photo, described: Record) -> Record:
        """Return the columns that name the photo. They still credit the model of `described`."""
        path = relative_image_path(photo.path.resolve(), self._out.parent.resolve())
        columns = {"image_path": path, HASH_COLUMN: photo.content}
        model = _source_part(described, "model")
        if model:
            columns["source"] = _source(photo, model)
        return columns

    def _handle_orphans(self, prune: bool) -> None:
        """Drop the rows whose photo is gone, or warn that they are kept."""
        gone = orphans(self._rows, self._row_of, self._out.parent, self._folder)
        if prune:
            dropped = set(map(id, gone))
            self._rows = [row for row in self._rows if id(row) not in dropped]
            self._outcome.dropped = len(gone)
        elif gone:
            paths = [row["image_path"] for row in gone]
            warn(
                f"Kept {len(gone)} rows whose photo is gone or has left the labels file: "
                f"{first_few(paths, 3)}. --prune drops them."
            )

    def _sort_rows(self) -> None:
        """Put the rows in their photos' order, after all others, whichever reply came first."""
        positions = {
            id(self._row_of.get(photo.path)): position
            for position, photo in enumerate(self._photos)
        }
        self._rows.sort(key=lambda row: positions.get(id(row), -1))

    def _save(self) -> None:
        if self._rows != self._journal.read():
            write_records(self._out, self._rows)


def _labelled(photo: Photo, row: Record | None) -> Photo:
    """Return the photo with the brand of its row, which the user may have corrected.

    A labels file overrules the row. So does a file name that has changed to another brand.
    """
    if not row or not row.get("brand") or photo.brand_method != FROM_FILE_NAME:
        return photo
    earlier_name = _source_part(row, "name") or photo.name
    if photo.brand and label_key(photo.brand) != label_key(brand_from_name(earlier_name)):
        return photo
    aliases = row["aliases"] if isinstance(row.get("aliases"), list) else ()
    return replace(photo, brand=row["brand"], aliases=tuple(aliases))


def _copy_key(photo: Photo) -> tuple[str | Path, str]:
    """Return a key that is equal for photos that can share a description.

    The brand is part of it, since it decides what is masked.
    """
    return photo.content or photo.path, photo.brand


def _label_columns(photo: Photo) -> Record:
    return {
        "brand": photo.brand,
        "aliases": list(photo.aliases),
        "brand_label_method": photo.brand_method,
    }


def _source(photo: Photo, model: str) -> str:
    """Return the text of the `source` column."""
    return f"photo: {photo.name}, described by {model}"


def _source_part(row: Record, part: str) -> str:
    """Return the photo's "name" or the "model" from a row's `source`, or "" if it has neither."""
    found = _SOURCE.fullmatch(str(row.get("source")))
    return found[part] if found else ""
