"""Find the script's own host-bound functions, and make regions of them."""
