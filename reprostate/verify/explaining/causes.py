"""Find the cause of a difference, with further launches where they can settle it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ..compare import Counts, Divergence, first_difference
from ..launching.launcher import Launcher
from ..launching.traces import Conditions, Launch
from ..protocol import STREAMS, LaunchPlan, TracedLine, moment
from ..report import Cause
from .origins import origins
from .suspects import Suspect, differences, ranked, stock_loaders

_MOST_TRIALS = 10


@dataclass(frozen=True)
class Baseline:
    """A script, its first run, and the plan by which later launches keep to that run."""

    launcher: Launcher
    first: Launch
    plan: LaunchPlan

    def up_to(self, difference: Divergence) -> LaunchPlan:
        return replace(self.plan, until=min(difference.at + 1, self.plan.until or 0))


@dataclass(frozen=True)
class Restart:
    killed: int  # the step of the dump that the kill followed
    contents: Path  # of the directory at the kill
    launch: Launch


def why_not_repeatable(baseline: Baseline, other: Conditions, difference: Divergence) -> list[Cause]:
    plan = replace(baseline.up_to(difference), lines=difference.at)
    why = "following two runs line by line"
    one, two = (baseline.launcher.launch(why, plan, it) for it in (baseline.first.conditions, other))
    return origins(one.lines, two.lines)


def dumps_before(baseline: Baseline, difference: Divergence) -> list[int]:
    """The likeliest to have done it come first."""
    positions = sorted({it["at"] for it in baseline.first.main.all("dump") if it["at"] <= difference.at})
    return list(dict.fromkeys(positions[:-4:-1] + positions[:1]))


def why_dumping_matters(dumping: Launch, positions: list[int]) -> list[Cause]:
    causes = []
    for at in positions:
        before, after = moment("before", at), moment("after", at)
        by_rank = [
            differences(*(it.inventories.get(name, {}) for name in (before, after))) for it in dumping.ranks
        ]
        for it in _merged(by_rank):
            was, now = it.was, it.now.text if it.now else "nothing"
            change = "" if now == was.text else f" from {was.text} to {now}"
            by = f"the state_dict of {was.owner!r}" if was.owner else "a registered object's state_dict"
            text = f"the dump changes `{was.label}`{change}; {by} has a side effect"
            fix = "make state_dict only read, and return copies"
            causes.append(Cause([was.label], text, fix, ranks=it.ranks))
    return causes


def why_resume_diverges(
    baseline: Baseline,
    restart: Restart,
    went_on: Launch,
    difference: Divergence,
    counts: Counts,
    noise: Collection[str],
) -> list[Cause]:
    """`went_on` has kept its values at the position that the restart went on from."""
    restored, start = restart.launch, restart.launch.main.start
    loads = restored.main.all("load")
    if loads and not (start and start["at"]) and not any(load["whole"] for load in loads):
        site = loads[-1]["site"] or "load"
        text = f"{site} restores some objects, but no counter or stream, so training starts over with them"
        return [Cause([site], text, "resume with state.load(path), without only=")]
    if not start:
        return []
    by_rank = [
        ranked(ours, theirs, noise) for ours, theirs in zip(went_on.ranks, restored.ranks, strict=False)
    ]
    suspects = _merged(by_rank)
    plan = replace(baseline.up_to(difference), focus=start["at"], donor=str(went_on.folder))

    def rerun(why: str, chosen: Collection[Suspect]) -> Launch:
        paths = [path for suspect in chosen for path in suspect.paths]
        carry = {str(rank): paths for rank in range(len(by_rank)) if paths}
        return baseline.launcher.launch(
            why, replace(plan, carry=carry), restored.conditions, restart.contents
        )

    def cures(chosen: list[Suspect]) -> bool:
        names = f"`{chosen[0].was.label}`" if len(chosen) == 1 else f"{len(chosen)} suspects"
        trial = rerun(f"carrying {names} across the restart", chosen)
        # It runs one step past the difference, which carrying the batch in hand would only put off.
        differs = first_difference(baseline.first, trial, counts, whole=False)
        return bool(trial.ranks) and not trial.trouble and not differs

    @cache
    def lines_between() -> tuple[list[TracedLine], list[TracedLine]]:
        return went_on.lines, rerun("following the lines after the load", []).lines

    proven = _needed(suspects, cures)
    if not proven:  # so the cause is likelier to be something that cannot be carried
        loaders = stock_loaders(went_on.ranks[difference.rank], start["at"])
        suspects = loaders + sorted(suspects, key=lambda it: it.was.kind != "iterator")
    causes: list[Cause] = []
    for suspect in proven + [it for it in suspects if it not in proven and not it.is_temporary]:
        cause = suspect.cause()._replace(proven=suspect in proven, ranks=suspect.ranks)
        is_likely = cause.proven if proven else len(causes) < 3
        if is_likely and (suspect.is_registered or suspect.paths == [STREAMS]):
            cause = _with_lines(cause, suspect.was.label, *lines_between())
        causes.append(cause)
    return causes


def _merged(by_rank: list[list[Suspect]]) -> list[Suspect]:
    merged: dict[str, Suspect] = {}
    for rank, suspects in enumerate(by_rank):
        for suspect in suspects:
            merged.setdefault(suspect.paths[0], suspect).ranks.append(rank)
    return sorted(merged.values(), key=lambda suspect: -suspect.score)


def _needed(suspects: list[Suspect], cures: Callable[[list[Suspect]], bool]) -> list[Suspect]:
    """A few suspects that cure together, and of which none can be left out; or none."""
    trials = 0

    def tried(chosen: list[Suspect]) -> bool:
        nonlocal trials
        trials += 1
        return cures(chosen)

    if not suspects or tried(suspects[:1]):
        return suspects[:1]
    # The likeliest few go first, since carrying a hundred values may break what one would mend.
    sizes = sorted({min(size, len(suspects)) for size in (3, 12, len(suspects))} - {1})
    low, high = 1, next((size for size in sizes if tried(suspects[:size])), 0)
    needed: list[Suspect] = []
    # `needed` cures with the first `high`, and not with the first `low`.
    while high and trials < _MOST_TRIALS:
        if high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if tried(needed + suspects[:middle]) else (middle, high)
        else:
            needed.insert(0, suspects[low])
            low, high = 0, 0 if low == 0 or tried(needed) else low
    return suspects[:high] + needed


def _with_lines(cause: Cause, name: str, went_on: list[TracedLine], restored: list[TracedLine]) -> Cause:
    """Name the statement that changes a saved thing in just one of the runs, before the next step."""
    ours, theirs = ([line for line in lines if name in line.wrote] for lines in (went_on, restored))
    what = "moves the random streams" if name == STREAMS else f"changes `{name}`"
    isolate = ", or into `with state.isolated(label):`" if name == STREAMS else ""
    for lines, others, when, fix in (
        (theirs, ours, "after the load, which the run that went on does not", "to before the load"),
        (ours, theirs, "after the dump, and a restart skips that", "to before the dump"),
    ):
        sites = {line.site for line in others}
        if only := [line for line in lines if line.site not in sites]:
            keys = {line.key for line in only}
            outer = next(line for line in only if line.caller not in keys)
            culprits = list(dict.fromkeys([outer.site, only[0].site, *cause.culprits]))
            text = f"{outer.site} `{outer.text}` {what} {when}"
            return cause._replace(culprits=culprits, text=text, fix=f"move it {fix}{isolate}")
    return cause
