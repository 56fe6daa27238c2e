"""The files that are mapped into this process's memory. Only Linux lists them."""

import os
from typing import NamedTuple


class Mapping(NamedTuple):
    start: int
    end: int
    file: tuple[bytes, bytes]  # its device and inode
    offset: int
    is_shared: bool
    is_writable: bool
    path: str


def of_files() -> list[Mapping]:
    """In the order of their addresses."""
    try:
        with open("/proc/self/maps", "rb") as listing:
            rows = [line.rstrip(b"\n").split(maxsplit=5) for line in listing]
    except OSError:
        return []
    found = []
    for addresses, rights, offset, device, inode, *name in rows:
        if inode != b"0":
            start, end = (int(address, 16) for address in addresses.split(b"-"))
            place = start, end, (device, inode), int(offset, 16)
            found.append(
                Mapping(*place, b"s" in rights, b"w" in rights, os.fsdecode(b"".join(name)))
            )
    return found
