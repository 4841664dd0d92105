"""Find the variable or the line behind a difference, and say what mends it."""
