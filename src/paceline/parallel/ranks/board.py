"""What stalled ranks tell each other, through the store that their job already has.

A restarted job may find its predecessor's keys there. So counters only grow, and a reader goes by
how they have changed since it began to look.
"""

import json
import os
import socket
from dataclasses import dataclass
from typing import Any

import torch.distributed

dist: Any = torch.distributed  # its stubs leave out the stores
_CONNECT_SECONDS = 2.0


@dataclass(frozen=True)
class Counters:
    calls: int  # grows while some rank waits in a collective
    beats: int  # grows for as long as a rank that has called is alive
    pardons: int  # grows when such a rank ends without an error
    warnings: int


class Board:
    """No method waits for a key. Each raises `RuntimeError` or `OSError` if the store is gone."""

    def __init__(self, group: Any) -> None:
        self._root = group.get_group_store()
        while isinstance(self._root, dist.PrefixStore):
            self._root = self._root.underlying_store
        self._store = dist.PrefixStore("paceline", self._root)

    def is_usable(self) -> bool:
        """A store of the script's own making may not expect a second thread."""
        return type(self._root) in (dist.TCPStore, dist.FileStore)

    def is_torchruns(self) -> bool:
        """Such a store outlives the ranks."""
        return (
            os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
            and isinstance(self._root, dist.TCPStore)
            and str(self._root.port) == os.environ.get("MASTER_PORT")
        )

    def knock(self) -> None:
        """Do this first: rank 0 may have finished, and torch logs a C++ stack at a dead store."""
        if isinstance(self._root, dist.TCPStore):
            socket.create_connection((self._root.host, self._root.port), _CONNECT_SECONDS).close()

    def counters(self) -> Counters:
        names = ("calls", "beats", "pardons", "warnings")
        return Counters(*(self._store.add(name, 0) for name in names))

    def bump(self, counter: str) -> int:
        return int(self._store.add(counter, 1))

    def post(self, key: str, value: object) -> None:
        self._store.set(key, json.dumps(value))

    def read(self, key: str) -> Any:
        return json.loads(self._store.get(key)) if self._store.check([key]) else None
