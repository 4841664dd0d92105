"""What must be known of the streaming datasets of Hugging Face, which is not imported."""

from typing import Any

from ..randomness.search import GeneratorSearch

# The steps of a pipeline that hold no sample back and draw nothing, so that their state is whole.
_WHOLE = {
    "ArrowExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "MappedExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "SelectColumnsIterable",
    "StepExamplesIterable",
}


def is_lossy(search: GeneratorSearch) -> bool:
    """Whether a `state_dict` may leave something out, as it does a shuffle buffer."""
    steps = [x for x in search.streaming if hasattr(x, "_init_state_dict")]
    return not all(map(_is_whole, steps))


def _is_whole(step: Any) -> bool:
    # A function given to `from_generator` is run again up to its place, and would make other draws.
    source = getattr(getattr(step, "generate_examples_fn", None), "__qualname__", "")
    plain = not (getattr(step, "batched", False) or source.startswith("Generator."))
    return plain and type(step).__name__ in _WHOLE


def own_generators(search: GeneratorSearch) -> set[int]:
    """The ids of those that the library copies and shifts by itself, for each epoch and worker."""
    return {id(x.generator) for x in search.streaming if "generator" in getattr(x, "__dict__", ())}


def forget_loaded_state(search: GeneratorSearch) -> None:
    """A loaded state holds for every later iteration in the same epoch."""
    for dataset in search.streaming:
        if getattr(dataset, "_starting_state_dict", None):
            dataset._starting_state_dict = None


def settled(state: Any) -> Any:
    """Without a copy of the place that is never read, and that stops moving after a load."""
    if type(state) is not dict:
        return state
    if state.get("type") == "RebatchedArrowExamplesIterable" and state.get("previous_state"):
        state = state | {"examples_iterable": state["previous_state"]}
    return {key: settled(value) for key, value in state.items()}


def between_laps(state: Any) -> Any:
    """Without the place in the last lap, which a load does not bring back and the next lap does not need."""
    if type(state) is not dict:
        return state
    if state.keys() == {"examples_iterable", "epoch"}:
        return {"examples_iterable": None, "epoch": -1}  # the library ignores a state of another epoch
    return {key: between_laps(value) for key, value in state.items()}
