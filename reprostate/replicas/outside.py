"""Notice a sum or a gather over the processes between two calls: it counts equal values once for each."""

import time
from collections import Counter

from ..errors import caution
from ..ranks import scripts_collective_names, scripts_collectives


class Outside:
    """Counting the script's collectives is cheap, but only torch's record tells a sum from a barrier.

    Reading that is dear, so it is done the 1st, 2nd, 4th... time that the count has grown by some number.
    """

    def __init__(self) -> None:
        self._count: int | None = None  # None until a call has ended: set-up may gather, as DDP's does
        self._since = 0
        self._times: Counter[int] = Counter()

    def begin(self) -> None:
        self._count, self._since = scripts_collectives(), time.time_ns()

    def check(self) -> None:
        if self._count is None or (grown := scripts_collectives() - self._count) <= 0:
            return
        self._times[grown] += 1
        names = scripts_collective_names(self._since) if self._times[grown].bit_count() == 1 else ()
        self.begin()
        if sums := sorted(it for it in names if ("reduce" in it or "gather" in it) and "barrier" not in it):
            caution(
                f"The script or a library called {' and '.join(sums)} outside state.accumulate, so the "
                "result may depend on the number of processes. With replicas=, every process sees all the "
                "batches of a validation: leave out the sum over the processes, and give a metric of "
                "torchmetrics sync_on_compute=False. Combine what the passes computed with state.average, "
                "and share one process's decision with a broadcast."
            )
