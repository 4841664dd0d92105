"""Where two launches differ, and which differences count."""
