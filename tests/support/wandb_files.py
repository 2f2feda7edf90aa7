"""Reading an offline W&B run, which is a LevelDB-style log of protobuf records."""

import json

from wandb.proto.wandb_internal_pb2 import Record

_BLOCK_BYTES = 32768
_HEADER_BYTES = 7  # A checksum of four bytes, a length of two, and the kind of piece.
_ENDS_A_RECORD = (1, 4)  # The kinds "whole" and "last".


def records(path):
    """Yield the log's records. One that crosses the end of a block is stored in pieces."""
    data = path.read_bytes()
    position = _HEADER_BYTES
    pieces = b""
    while position + _HEADER_BYTES <= len(data):
        left_in_block = _BLOCK_BYTES - position % _BLOCK_BYTES
        if left_in_block < _HEADER_BYTES:
            position += left_in_block
            continue
        length = int.from_bytes(data[position + 4 : position + 6], "little")
        kind = data[position + 6]
        start = position + _HEADER_BYTES
        position = start + length
        pieces += data[start:position]
        if kind in _ENDS_A_RECORD:
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    """Return a record's items as a dictionary."""
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(path):
    """Return the points that were logged."""
    return [values(record.history.item) for record in records(path) if record.HasField("history")]


def summary(path):
    """Return what was put in the run's summary."""
    return values(item for record in records(path) for item in record.summary.update)


def log_of(folder):
    """Return the log of the one offline run in a folder."""
    [log] = folder.glob("wandb/offline-run-*/*.wandb")
    return log


def run_in(folder):
    """Return the record that names and configures the offline run in a folder."""
    return next(record.run for record in records(log_of(folder)) if record.HasField("run"))
