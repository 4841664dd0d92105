"""Checks each resume against the steps that the killed process had already taken. See docs/audit.md."""

from .auditor import Auditor

__all__ = ["Auditor"]
