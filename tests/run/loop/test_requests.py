import multiprocessing
import os
import signal
import threading
import time

import psutil
import pytest

import reprostate as rs
from tests.processes import in_child
from tests.run.training import count, learn, rows, send, set_up, snapshots, starts, train

SIGNALS = [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT]


def status_of(function, *args, **kwargs):
    with pytest.raises(SystemExit) as leaving:
        in_child(function, *args, **kwargs)
    return leaving.value.code


@pytest.mark.parametrize("number", SIGNALS)
def test_a_signal_to_the_group_finishes_the_step_dumps_and_exits_non_zero(tmp_path, number):
    def signal_the_group(run):
        workers = [child.pid for child in multiprocessing.active_children()]
        (tmp_path / "workers").write_text(" ".join(map(str, workers)))
        os.killpg(0, number)
        time.sleep(0.1)  # long enough for a worker's death to be noticed

    def in_a_group_of_its_own():
        os.setsid()
        signal.signal(number, signal.SIG_DFL)  # the tests themselves may run under nohup
        train(tmp_path / "run", {3: signal_the_group}, workers=2, background=True)

    assert status_of(in_a_group_of_its_own) == 128 + number
    assert (snapshots(tmp_path / "run"), starts(tmp_path / "run")[0]["ended"]) == ({0: 3}, number.name)
    workers = list(map(int, (tmp_path / "workers").read_text().split()))
    assert len(workers) == 2
    assert not any(psutil.pid_exists(pid) and psutil.Process(pid).status() != "zombie" for pid in workers)
    assert train(tmp_path / "run") == train(tmp_path / "straight")
    assert rows(tmp_path / "run") == rows(tmp_path / "straight")


def test_a_signal_in_the_last_step_is_not_mistaken_for_the_end(tmp_path):
    assert status_of(train, tmp_path, {14: send(signal.SIGTERM)}) == 143
    assert max(snapshots(tmp_path).values()) == 14


@pytest.mark.parametrize(("moment", "expected"), [("before", {}), ("after", {0: 2})])
def test_a_signal_outside_the_loop_is_not_lost(tmp_path, moment, expected):
    def script():
        with rs.State(7), rs.Run(tmp_path) as run:
            if moment == "before":
                send(signal.SIGTERM)()
            list(run.iterate(steps=2))
            send(signal.SIGTERM)()
            assert not run.should_stop  # or a loop around iterate would end as if it were done

    assert (status_of(script), snapshots(tmp_path)) == (143, expected)


def test_a_loop_of_the_scripts_own_dumps_and_takes_signals_where_it_tests_should_stop(tmp_path):
    def script(signal_at=None):
        state, net, loader = set_up()
        with state, rs.Run(tmp_path / "run", every_steps=4) as run:
            batches = loader.forever()
            while not run.should_stop and state.steps_done < 14:
                with state.step():
                    run.log(loss=learn(net, next(batches)))
                    if state.steps_done == signal_at:
                        send(signal.SIGTERM)()
            return state.digest() | {"steps": state.steps_done}

    assert (status_of(script, 5), snapshots(tmp_path / "run")) == (143, {0: 4, 1: 6})
    assert in_child(script) == train(tmp_path / "straight")
    assert rows(tmp_path / "run") == rows(tmp_path / "straight")
    assert list(snapshots(tmp_path / "run").values()) == [4, 6, 8, 12, 14]


def test_a_run_under_nohup_goes_on_when_its_terminal_closes(tmp_path):
    def script():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        return count(tmp_path, 3, lambda run, step: send(signal.SIGHUP)())

    assert in_child(script) == [0, 1, 2]


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    def twice(run):
        send(signal.SIGINT)()
        assert run.should_stop
        send(signal.SIGINT)()
        pytest.fail("the step went on")

    with pytest.raises(KeyboardInterrupt):
        in_child(train, tmp_path, {6: twice})
    assert (snapshots(tmp_path), starts(tmp_path)[0]["ended"]) == ({0: 4}, "interrupted")


def test_handlers_are_put_back_even_when_the_run_is_refused(tmp_path):
    before = list(map(signal.getsignal, SIGNALS))
    count(tmp_path, 1, config={"lr": 1})
    with pytest.raises(rs.MismatchError):
        count(tmp_path, 1, config={"lr": 2})
    assert list(map(signal.getsignal, SIGNALS)) == before


def test_a_child_forked_in_a_step_can_still_be_terminated():
    def each(run, step):
        context = multiprocessing.get_context("fork")
        ready = context.Event()
        child = context.Process(target=lambda: (ready.set(), time.sleep(20)))
        child.start()
        ready.wait()
        child.terminate()
        child.join()
        assert child.exitcode == -signal.SIGTERM

    assert count(None, 1, each) == [0]


def test_a_run_works_on_another_thread(tmp_path):
    thread = threading.Thread(target=count, args=(tmp_path, 2))
    thread.start()
    thread.join()
    assert snapshots(tmp_path) == {0: 2}
