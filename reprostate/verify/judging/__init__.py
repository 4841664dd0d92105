"""Decide which launches to make, and what their differences mean."""
