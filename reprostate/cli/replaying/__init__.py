"""`replay`: take a run's steps again in a scratch folder, with the launcher of `verify`.

`scratch` makes the folder, `verify.inside.replayer` steers the script, and `findings` judges what it did.
"""

import math
import os
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import UsageError
from ...verify import Launcher, ProgressListener, command_starter
from ...verify.protocol import LaunchPlan
from ..curves import read_curves
from ..keys import Keys
from ..opening import locate_run
from ..text import say
from .findings import Findings, Replayed
from .scratch import free_folder, is_on_record, prepare


def replay_run(
    given: str,
    step: int,
    command: Sequence[str],
    *,
    into: str | None,
    ignored: Sequence[str],
    keys: Keys,
    progress: ProgressListener | None,
) -> int:
    """Returns the exit status."""
    if not any("{dir}" in word for word in command):
        raise UsageError(
            f"The command {shlex.join(command)!r} has no {{dir}}, so it was not run. Put {{dir}} where the "
            "run's directory goes."
        )
    run = locate_run(given)
    recorded = read_curves(run)
    was_taken = is_on_record(run, step, recorded, keys)
    folder, plan = free_folder(into, run, step), LaunchPlan(replay=step, original=run)
    os.makedirs(os.path.dirname(folder), exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=".replay-", dir=os.path.dirname(folder)) as beside,
        Launcher(command_starter(command), math.inf, progress) as launcher,
    ):
        source = prepare(run, step, start := f"{beside}/start", keys)

        def launch(why: str, directory: str) -> Replayed:
            conditions = launcher.conditions(directory)
            if (hash_seed := os.environ.get("PYTHONHASHSEED", "")).isdigit():  # the run may depend on it
                conditions = replace(conditions, hash_seed=int(hash_seed))
            return Replayed(launcher.launch(why, plan, conditions, Path(start)))

        try:
            replayed = launch(f"through step {step}", folder)
            replayed.require_arrival(step)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        replayed.write_index(step)
        findings = Findings(run, step, recorded, replayed, ignored)
        if findings.partings and not replayed.trouble:
            findings.compare_with(launch("again, to tell timers from training", f"{beside}/again"))
    say(f"Replayed {run} from {source or 'its start'} in {folder}")
    return findings.report(was_taken)
