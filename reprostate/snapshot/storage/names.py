"""The names of a snapshot's files. Nothing else in its directory is ever opened or removed."""

import re
import secrets

import xxhash

MANIFEST = "manifest.msgpack"
MARKER = "reprostate.committed"
LOCK = "reprostate.lock"

_NAME = re.compile(r"((?:[A-Za-z0-9_-]{1,48}\.)?rs[0-9a-f]{32})([0-9a-f]{8})?\.(safetensors|sealed|tmp)")


def new_name(suffix: str, label: str = "") -> str:
    """A name that no file has had before, so a name's contents never change."""
    label = re.sub(r"[^A-Za-z0-9_-]", "_", label[:48]).lstrip("-")
    stem = f"{label}.rs{secrets.token_hex(16)}".lstrip(".")
    return f"{stem}{_check_digits(stem, suffix)}.{suffix}"


def is_ours(name: str) -> bool:
    """Whether `new_name` made it. One that a person made up or changed fails its check digits."""
    match = _NAME.fullmatch(name)
    return match is not None and match[2] == _check_digits(match[1], match[3])


def looks_like_ours(name: str) -> bool:
    """Format 1 had no check digits, so only a manifest can tell that such a file is a snapshot's."""
    return bool(_NAME.fullmatch(name))


def is_reserved(name: str) -> bool:
    """Whether a snapshot's directory may hold a file of this name."""
    return name in (MANIFEST, MARKER, LOCK) or looks_like_ours(name)


def _check_digits(stem: str, suffix: str) -> str:
    return xxhash.xxh32_hexdigest(f"{stem}.{suffix}".encode())
