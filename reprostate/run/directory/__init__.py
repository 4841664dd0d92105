"""The run directory and what is kept in it. docs/run-directory.md describes each file."""
