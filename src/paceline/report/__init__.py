"""Present what was measured: in the terminal, and in saved files."""
