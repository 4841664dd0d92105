"""What a `Tagged` stands for, to a reader who has only the snapshot and none of the live objects."""

from ..encoding.literals import parse_literal
from ..tree import INFO, Contents, Tagged, Tree

REFERENCES = ("link", "setup", "address")  # the kinds that name an object, and do not hold it


def changes_in(contents: Contents) -> dict[str, dict[str, Tagged]]:
    """The ordinary attributes that training has changed, by object and path. Format 1 has none."""
    plain = {name: tree.value for name, tree in contents.objects.items() if _is_kind(tree, "plain")}
    return {name: found for name, found in (contents.own.get("changes", {}) | plain).items() if found}


def name_of(reference: Tagged) -> str:
    if reference.kind == "address":
        return f"{reference.extra}({name_of(reference.value)})"
    return str(reference.value) if reference.kind == "link" else "".join(reference.extra)


class Meanings:
    """Of one rank's trees. What two trees refer to is one object in both."""

    def __init__(self, contents: Contents) -> None:
        self._contents, self._changes = contents, changes_in(contents)
        self._known: dict[tuple[int, str], Tree] = {}

    def of(self, tagged: Tagged) -> Tree:
        """Another tree, which may be tagged again, or a literal's value."""
        match tagged:
            case Tagged("link", name) if name == INFO:
                return self._contents.own["info"]
            case Tagged("link", name):
                return self._contents.objects.get(name, name)
            case Tagged("setup", _, (name, label)):
                return self._changed_in(self._changes.get(name, {}), label)
            case Tagged("plain", changes):
                return self._changed_in(changes, "")
            case Tagged("address"):
                return name_of(tagged)
            case Tagged("literal"):
                return parse_literal(tagged)
        return tagged.value

    def of_key(self, tagged: Tagged) -> Tree:
        """An object's state cannot be hashed, so as a key it has its name."""
        return name_of(tagged) if tagged.kind in REFERENCES else self.of(tagged)

    def _changed_in(self, changes: dict[str, Tagged], label: str) -> Tree:
        key = id(changes) if changes else 0, label
        if key not in self._known:
            self._known[key] = _below(changes, label)
        return self._known[key]


def _below(changes: dict[str, Tagged], label: str) -> Tree:
    """What training has changed in an object of set-up: all its items or values, or else parts by path."""
    found = {}
    for change in changes.values():
        owner, slot = change.extra
        is_inside = owner == label or owner.startswith((f"{label}.", f"{label}["))
        if is_inside and not _is_kind(change.value, "deleted"):
            found[f"{owner[len(label) :]}{'.' if slot else ''}{slot}".removeprefix(".")] = change.value
    return found[""] if found.keys() == {""} else found


def _is_kind(tree: Tree, kind: str) -> bool:
    return isinstance(tree, Tagged) and tree.kind == kind
