"""The names of a snapshot's files. Nothing else in its directory is ever opened or removed."""

import re
import secrets

MANIFEST = "manifest.msgpack"
MARKER = "reprostate.committed"
LOCK = "reprostate.lock"

_OURS = re.compile(r"([A-Za-z0-9_-]{1,48}\.)?rs[0-9a-f]{32}\.(safetensors|sealed|tmp)")


def new_name(suffix: str, label: str = "") -> str:
    """A name that no file has had before, so a name's contents never change."""
    label = re.sub(r"[^A-Za-z0-9_-]", "_", label[:48]).lstrip("-")
    return f"{label}.rs{secrets.token_hex(16)}.{suffix}".lstrip(".")


def is_reserved(name: str) -> bool:
    """Whether a snapshot's directory may hold a file of this name."""
    return name in (MANIFEST, MARKER, LOCK) or is_ours(name)


def is_ours(name: str) -> bool:
    return bool(_OURS.fullmatch(name))
