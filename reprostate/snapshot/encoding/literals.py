"""The value types of the standard library that are stored as text or numbers, and the name of the type."""

from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID

from ..tree import Tagged, Tree

LITERALS: dict[type, tuple[Callable[[Any], Tree], Callable[[Any], object]]] = {
    Decimal: (str, Decimal),
    Fraction: (str, Fraction),
    UUID: (str, UUID),
    date: (date.isoformat, date.fromisoformat),
    datetime: (datetime.isoformat, datetime.fromisoformat),
    timedelta: (lambda it: (it.days, it.seconds, it.microseconds), lambda parts: timedelta(*parts)),
}
_PARSERS = {cls.__name__: parse for cls, (_, parse) in LITERALS.items()}


def literal_of(value: object) -> Tagged:
    return Tagged("literal", LITERALS[type(value)][0](value), type(value).__name__)


def parse_literal(literal: Tagged) -> object:
    return _PARSERS[literal.extra](literal.value)
