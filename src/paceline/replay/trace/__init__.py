"""Watch a real call's Python, instruction by instruction, for what it reads and does."""
