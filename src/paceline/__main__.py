"""The `paceline` command and `python -m paceline`."""

import sys

from paceline.launch.shadowing import OwnImports


def main() -> None:
    # The working directory is often on sys.path, and may hold a `random.py` or a `click.py`.
    with OwnImports():
        from paceline.cli.main import main as command

        sys.exit(command(sys.argv[1:]))


if __name__ == "__main__":
    main()
