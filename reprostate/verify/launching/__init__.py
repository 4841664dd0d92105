"""Start a script, watch over its processes, and read what they recorded."""
