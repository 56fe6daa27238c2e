"""What it takes for another interpreter to load Paceline as it starts."""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_HERE = os.path.dirname(os.path.abspath(__file__))
_BOOT = os.path.join(_HERE, "boot")
ROOT = os.path.dirname(os.path.dirname(_HERE))  # where `paceline` is imported from


def path_before(inherited: str | None) -> str:
    """The value for PYTHONPATH."""
    return _BOOT + os.pathsep + inherited if inherited else _BOOT


def interpreter_options(command: Sequence[str]) -> list[str]:
    """The options of a `python` command line, one to a word: `-uX dev -m x` gives `-u`, `-Xdev`."""
    options: list[str] = []
    words = iter(command[1:])
    for word in words:
        if word == "--check-hash-based-pycs":
            options += [word, next(words, "")]
            continue
        if word in ("-", "--") or not word.startswith("-"):
            break
        for position, letter in enumerate(word[1:], start=2):
            if letter in "cm":
                return options
            if letter in "WX":
                options.append(f"-{letter}{word[position:] or next(words, '')}")
                break
            options.append(f"-{letter}")
    return options
