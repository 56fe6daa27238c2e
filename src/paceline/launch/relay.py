"""Ranks that a script starts leave their figures in a folder, for the script's own summary."""

import contextlib
import dataclasses
import json
import os
import shutil

from paceline.replay.ledger import Entry
from paceline.report import saved


def arrive(folder: str, rank: int) -> None:
    with contextlib.suppress(OSError):
        os.mkdir(folder, 0o700)
    leave(folder, rank, [])


def leave(folder: str, rank: int, entries: list[Entry]) -> None:
    """Nothing is left if the script has ended already, and taken the folder away."""
    regions = [dataclasses.asdict(entry) for entry in entries]
    with contextlib.suppress(OSError):
        if _is_ours(folder):
            path = os.path.join(folder, f"{os.getpid()}.json")
            saved.write(path, {"rank": rank, "regions": regions})


def collect(folder: str) -> tuple[set[int], list[Entry]]:
    """The ranks that arrived, and what they left. The folder is removed."""
    ranks, entries = set(), []
    with contextlib.suppress(OSError):
        if _is_ours(folder):
            for name in sorted(n for n in os.listdir(folder) if n.endswith(".json")):
                with open(os.path.join(folder, name), encoding="utf-8") as file:
                    left = json.load(file)
                ranks.add(left["rank"])
                entries += [Entry(**fields) for fields in left["regions"]]
            shutil.rmtree(folder)
    return ranks, entries


def _is_ours(folder: str) -> bool:
    return not hasattr(os, "getuid") or os.lstat(folder).st_uid == os.getuid()
