"""Does the script repeat, is dumping neutral, and does it resume?

A correct script costs three runs and a few start-ups: the first run, one that is killed and restarted
several times, and one whose dumps are skipped. All other launches explain a fault.
"""

from collections import defaultdict
from dataclasses import replace

from ..compare import (
    Divergence,
    counts_after_a_restart,
    counts_between_fresh_runs,
    differing_plain,
    first_difference,
    label,
    moving,
)
from ..explaining import suspects
from ..explaining.causes import (
    Baseline,
    Restart,
    dumps_before,
    why_dumping_matters,
    why_not_repeatable,
    why_resume_diverges,
)
from ..launching.launcher import Launcher
from ..launching.traces import Launch
from ..protocol import LaunchPlan
from ..report import Cause, Report, listed, on_ranks

_FEWEST_KILLS, _MOST_KILLS = 2, 5
# Start-ups may take this many times one run, or this many seconds.
_STARTUP_RUNS, _STARTUP_SECONDS = 1.5, 25


class _Verdict(Exception):
    def __init__(self, report: Report) -> None:
        self.report = report


def examine(launcher: Launcher, steps: int | None = None, everywhere: bool = False) -> Report:
    """Kills come after a varied few of the dumps or, with `everywhere`, after each."""
    try:
        baseline = _first_run(launcher, steps)
        return _judge(
            baseline,
            list(range(1, baseline.first.main.furthest)) if everywhere else _choose_kills(baseline.first),
        )
    except _Verdict as verdict:
        return verdict.report


def _first_run(launcher: Launcher, steps: int | None) -> Baseline:
    first = _sound(launcher.launch("first run", LaunchPlan(cut=steps), launcher.conditions()), "the script")
    main = first.main
    positions, last = {record["at"] for record in main.all("dump")}, main.furthest
    if not positions - {0}:
        raise _inconclusive(
            "the script never dumps once training has begun, so no resume can be tried", first
        )
    if not positions - {0, last}:
        raise _inconclusive("the script dumps only at its very end, so no resume can be tried", first)
    plan = LaunchPlan(
        unit=main.unit,
        program=main.all("hello")[0]["program"],
        observe=sorted({at for trace in first.ranks for _, at in trace.observations}),
        last=last,
        until=last if main.end and main.end["why"] == "cut" else last + 1,
    )
    return Baseline(launcher, first, plan)


def _choose_kills(first: Launch) -> list[int]:
    """A dump of each sort (by its line, and whether an epoch ends there), then late and early ones."""
    sorts, last = defaultdict(list), first.main.furthest
    for dump in first.main.all("dump"):
        if 0 < dump["at"] < last:
            sorts[dump["edge"], dump["site"]].append(dump["at"])
    every = sorted({at for positions in sorts.values() for at in positions})
    typical = {sort: positions[len(positions) // 2] for sort, positions in sorts.items()}
    by_edge = {edge: at for (edge, _), at in typical.items()}
    wanted = dict.fromkeys([*by_edge.values(), every[-1], every[0], *typical.values(), *every[1:]])
    affordable = int(max(_STARTUP_RUNS * first.seconds, _STARTUP_SECONDS) / first.startup)
    return sorted(list(wanted)[: min(max(affordable, _FEWEST_KILLS), _MOST_KILLS)])


def _judge(baseline: Baseline, kills: list[int]) -> Report:
    launcher, first, plan = baseline.launcher, baseline.first, baseline.plan
    fresh = _sound(
        launcher.launch("second run", replace(plan, kill=kills[0]), launcher.conditions()),
        "run again, the script",
    )
    _require_repeat(baseline, fresh)
    restarts, failed = _kill_and_restart(baseline, fresh, kills)
    went_on, notes = _run_without_dumps(baseline, fresh, restarts, failed)

    noise = differing_plain(first, [fresh, went_on])
    counts = counts_after_a_restart(first, noise)
    for restart in restarts:
        launch, word = restart.launch, first.main.all("dump")[-1]["word"]
        killed = f"killed after {word} {restart.killed}"
        if difference := first_difference(first, launch, counts):
            start = launch.main.start
            if start and restart is not failed:
                keeping = replace(
                    baseline.up_to(difference), focus=start["at"], inventory=list(went_on.main.inventories)
                )
                went_on = _sound(
                    launcher.launch("keeping the values", keeping, went_on.conditions), "the script"
                )
            unsteady = suspects.unsteady(went_on.ranks[difference.rank], fresh.ranks[difference.rank])
            causes = why_resume_diverges(baseline, restart, went_on, difference, counts, unsteady)
            return _differs("resume-diverges", f"{killed}, {difference.text}", baseline, difference, causes)
        _sound(launch, f"{killed} and restarted, the script")
        if _started_over(launch):
            reason = f"{killed}, the script started over without loading a snapshot, so no resume was tried"
            raise _inconclusive(reason, launch)
    return _latent(baseline, went_on, restarts) or _identical(baseline, went_on, restarts, noise, notes)


def _kill_and_restart(
    baseline: Baseline, launch: Launch, kills: list[int]
) -> tuple[list[Restart], Restart | None]:
    """One run, in as many launches as it takes; and the restart at which it went wrong."""
    restarts: list[Restart] = []
    counts = counts_between_fresh_runs(baseline.first)
    while launch.main.end and launch.main.end["why"] == "killed":
        dump = launch.main.all("dump")[-1]
        kill = next((at for at in kills if at > dump["at"]), baseline.first.main.furthest + 2)
        contents, conditions = (
            baseline.launcher.save(launch),
            baseline.launcher.conditions(launch.conditions.directory),
        )
        why = f"restart after {dump['word']} {dump['step']}"
        launch = baseline.launcher.launch(why, replace(baseline.plan, kill=kill), conditions, contents)
        restarts.append(Restart(dump["step"], contents, launch))
        if launch.trouble or not launch.ranks or _started_over(launch):
            return restarts, restarts[-1]
        if first_difference(baseline.first, launch, counts):
            return restarts, restarts[-1]
    if not restarts:
        raise _inconclusive("run again, the script made no dump that it could be killed after", launch)
    return restarts, None


def _run_without_dumps(
    baseline: Baseline, fresh: Launch, restarts: list[Restart], failed: Restart | None
) -> tuple[Launch, list[str]]:
    """A run that is never killed, with an inventory wherever the one that was killed took one."""
    launcher, first = baseline.launcher, baseline.first
    launches = [fresh, *(restart.launch for restart in restarts)]
    plan = replace(
        baseline.plan, inventory=[name for it in launches for trace in it.ranks for name in trace.inventories]
    )
    conditions = launcher.conditions(fresh.conditions.directory)  # so that no path passes for a lost value
    if failed and failed.launch.ranks and failed.launch.main.start:
        plan = replace(plan, focus=failed.launch.main.start["at"])
        # If it was the restart's hash order that mattered, this run will differ as well.
        conditions = replace(conditions, hash_seed=failed.launch.conditions.hash_seed)
    quiet = launcher.launch("run without dumps", replace(plan, skip_dumps=True), conditions)
    difference = first_difference(first, quiet, counts_between_fresh_runs(first))
    if quiet.ranks and not quiet.trouble and not difference:
        return quiet, []

    dumps = dumps_before(baseline, difference) if difference else []
    around = [f"{when} {at}" for at in dumps for when in ("before", "after")]
    again = launcher.launch(
        "run with dumps again", replace(plan, inventory=plan.inventory + around), conditions
    )
    _require_repeat(baseline, _sound(again, "run again, the script"))
    dumped = first.main.all("dump")[0]["time"]
    reads = [load["at"] for load in first.main.all("load") if load["time"] > dumped]
    ended = difference and difference.at >= first.main.furthest
    if difference and not dumps:  # it came before any dump, and only sometimes
        _require_repeat(baseline, quiet)
    if difference and not any(at <= difference.at or ended for at in reads):
        causes = why_dumping_matters(again, dumps)
        summary = f"a run whose dumps are skipped {difference.text}"
        raise _Verdict(_differs("dump-changes-run", summary, baseline, difference, causes))
    return again, [
        "the script needs its own dumps to go on, so a run without them was compared only that far"
    ]


def _require_repeat(baseline: Baseline, other: Launch) -> None:
    if difference := first_difference(baseline.first, other, counts_between_fresh_runs(baseline.first)):
        causes = why_not_repeatable(baseline, other.conditions, difference)
        raise _Verdict(
            _differs("not-repeatable", f"a second run {difference.text}", baseline, difference, causes)
        )


def _latent(baseline: Baseline, went_on: Launch, restarts: list[Restart]) -> Report | None:
    for rank, trace in enumerate(went_on.ranks):
        if found := suspects.latent(trace, [restart.launch.ranks[rank] for restart in restarts]):
            start, names = found[0][0].start, [suspect.was.label for _, suspect in found]
            assert start
            where = f" on rank {rank}" if len(went_on.ranks) > 1 else ""
            summary = (
                f"killed after {start['word']} {start['step']}, loses {', '.join(names)}{where}; "
                "the registered bits have not moved yet"
            )
            difference = Divergence(start["at"], start["step"], names, "", rank)
            return _differs("resume-diverges", summary, baseline, difference, [it.cause() for _, it in found])
    return None


def _identical(
    baseline: Baseline, went_on: Launch, restarts: list[Restart], noise: set[str], notes: list[str]
) -> Report:
    if not (moving(baseline.first, "bits") or moving(baseline.first, "plain")):
        raise _inconclusive(
            "nothing that is registered ever changes, so there is nothing to compare", went_on
        )
    end = max(baseline.first.main.all("reached", "end"), key=lambda it: it["at"])
    killed = ", ".join(str(restart.killed) for restart in restarts)
    ranks = f" on {len(went_on.ranks)} ranks" if len(went_on.ranks) > 1 else ""
    summary = f"{end['step']} {end['word']}s{ranks} repeat, and resume exactly after kills at {killed}"
    lost = suspects.bystanders(went_on.main, [restart.launch.main for restart in restarts])
    lost += map(label, sorted(differing_plain(baseline.first, [it.launch for it in restarts]) - noise))
    if noise:
        notes = [*notes, f"saved, and different in each run: {listed(sorted(map(label, noise)))}"]
    if lost:
        notes = [
            *notes,
            f"different after a restart, with no effect on the bits: {listed(list(dict.fromkeys(lost)))}",
        ]
    return Report("identical", summary, notes=notes)


def _differs(
    verdict: str, summary: str, baseline: Baseline, difference: Divergence, causes: list[Cause]
) -> Report:
    rank, world = None, len(baseline.first.ranks)
    if world > 1:  # a collective spreads one rank's fault to all within the step, so the cause tells more
        rank = next(iter(causes[0].ranks if causes else ()), difference.rank)
        causes = [
            it._replace(text=f"{on_ranks(it.ranks, world)}, {it.text}") if it.ranks else it for it in causes
        ]
    notes = [] if causes else ["nothing that the script can reach explains it; look at files and extensions"]
    return Report(verdict, summary, difference.step, difference.objects, rank, causes, notes)


def _started_over(launch: Launch) -> bool:
    start = launch.main.start
    return not any(load["whole"] for load in launch.main.all("load")) and not (start and start["at"])


def _sound(launch: Launch, subject: str) -> Launch:
    if launch.trouble:
        raise _inconclusive(f"{subject} {launch.trouble}", launch)
    if not launch.ranks:
        reason = "was not seen to take a step, dump or load; it must use rs.State, and keep PYTHONPATH"
        raise _inconclusive(f"{subject} {reason}", launch)
    return launch


def _inconclusive(reason: str, launch: Launch) -> _Verdict:
    return _Verdict(Report("inconclusive", reason, output=launch.output))
