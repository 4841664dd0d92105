"""Find a class by its saved name, among those that the program has defined. Nothing is imported."""

from collections.abc import Callable, Iterator
from typing import Any

from ..location import Location
from ..walks import Build, Restore

ClassName = tuple[str, str]


def class_name(cls: type) -> ClassName:
    return cls.__module__, cls.__qualname__


def find_class(restore: Restore, name: ClassName, live: object, accepts: Callable[[type], bool]) -> Any:
    """The live value's class if it has this name, or else the latest one that has."""
    if type(live).__qualname__ == name[1] and accepts(type(live)):
        return type(live)
    if name not in restore.classes:
        named = [cls for cls in _descendants(object) if cls.__qualname__ == name[1] and accepts(cls)]
        # The module's name may differ: a script is `__main__` only when it is run.
        exact = [cls for cls in named if cls.__module__ == name[0]]
        restore.classes[name] = exact[-1] if exact else named[0] if len(named) == 1 else None
    return restore.classes[name]


def undefined(restore: Restore, name: ClassName, place: Location) -> Build:
    return restore.misfit(
        place, f"saved a {'.'.join(name)}; define or import that class before the load", None
    )


def _descendants(base: type) -> Iterator[type]:
    seen, pending = set(), [base]
    while pending:
        children: list[type] = type.__subclasses__(pending.pop())
        for cls in children:
            if id(cls) not in seen:
                seen.add(id(cls))
                pending.append(cls)
                yield cls
