"""Saved files: JSON with a schema number, written atomically."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Iterable, Mapping

from paceline.parallel.figures import Figures
from paceline.replay.ledger import Entry

SCHEMA = 1


def write_regions(path: str, entries: Iterable[Entry], replicas: Iterable[Figures] = ()) -> None:
    """The file of `paceline run --report`."""
    regions = [dataclasses.asdict(entry) for entry in entries]
    write(path, {"regions": regions, "replicas": [dataclasses.asdict(each) for each in replicas]})


def write(path: str, content: Mapping[str, object]) -> None:
    """A reader sees the old file or the whole new one, never a part."""
    partial = os.path.join(os.path.dirname(path), f".paceline-{os.urandom(6).hex()}.tmp")
    try:
        with open(partial, "x", encoding="utf-8") as file:
            json.dump({"schema": SCHEMA, **content}, file, indent=2)
            file.write("\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(partial)
