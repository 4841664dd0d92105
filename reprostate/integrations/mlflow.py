"""The MLflow tracker."""

import re
import time
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from ..run import RunInfo
from ..run.trackers import COMPLETE, flat, numbers_in
from .extras import require

_ID, _NEXT_STEP = "reprostate.id", "reprostate.next_step"
_BATCH = 900  # MLflow splits a request of over 1,000, and would send the tag with the first part
_LONGEST_NAME = 250
_STATUS = dict.fromkeys(COMPLETE, "FINISHED") | {"failed": "FAILED"}


class MLflow:
    """Sends logged numbers to the MLflow run that is tagged with this run's id, and the config as params.

    A step that MLflow holds is not sent again, and steps that it lacks are. Other values than numbers
    are left out, and what MLflow refuses in a name becomes `_`.

    Args:
        experiment: The name of the MLflow experiment. It is created if need be.
        tracking_uri: By default MLflow's own choice, such as `MLFLOW_TRACKING_URI`.
    """

    def __init__(self, experiment: str = "Default", tracking_uri: str | None = None) -> None:
        require("mlflow")
        self._experiment, self._uri = experiment, tracking_uri

    def start(self, run: RunInfo) -> int:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = self._client = MlflowClient(self._uri)
        known = client.get_experiment_by_name(self._experiment)
        experiment = known.experiment_id if known else client.create_experiment(self._experiment)
        tag = run.id.encode().hex() if re.search(r"[^\w-]", run.id) else run.id  # it goes into a query
        found = client.search_runs([experiment], f"tags.`{_ID}` = '{tag}'", max_results=1)
        theirs = found[0] if found else client.create_run(experiment, tags={_ID: tag}, run_name=run.name)
        self._id = theirs.info.run_id
        client.update_run(self._id, "RUNNING")
        params = {key: str(value) for key, value in _named(flat(run.config)).items()}
        new = [Param(key, value) for key, value in params.items() if key not in theirs.data.params]
        client.log_batch(self._id, params=new, synchronous=True)  # MLflow refuses to change one
        return int(theirs.data.tags.get(_NEXT_STEP, 0))

    def log(self, rows: Sequence[tuple[int, dict[str, Any]]]) -> None:
        from mlflow.entities import Metric, RunTag

        now, batch = int(time.time() * 1000), []
        for index, (step, values) in enumerate(rows, 1):
            batch += [Metric(key, value, now, step) for key, value in _named(numbers_in(values)).items()]
            if index == len(rows) or len(batch) + len(rows[index][1]) > _BATCH:
                if len(batch) > _BATCH:  # one row alone
                    self._client.log_batch(self._id, batch[_BATCH:], synchronous=True)
                tags = [RunTag(_NEXT_STEP, str(step + 1))]
                self._client.log_batch(self._id, batch[:_BATCH], tags=tags, synchronous=True)
                batch = []

    def finish(self, ended: str) -> None:
        self._client.set_terminated(self._id, _STATUS.get(ended, "KILLED"))


def _named(values: dict[str, Any]) -> dict[str, Any]:
    """Under names that MLflow takes. One that would be too long, or another's too, ends in a checksum."""
    names = {key: _name(key) for key in values}
    uses = Counter(names.values())
    for key, name in names.items():
        if len(name) > _LONGEST_NAME or (uses[name] > 1 and name != key):
            names[key] = f"{name[: _LONGEST_NAME - 9]}-{zlib.crc32(ascii(key).encode()):08x}"
    return {names[key]: value for key, value in values.items()}


def _name(key: str) -> str:
    """MLflow reads a name as a path, which must be relative and in normal form."""
    parts = re.sub(r"^\.\.|[^\w/. -]", "_", key).split("/")
    return "/".join("_" if part in ("", ".", "..") else part for part in parts)
