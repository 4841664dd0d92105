"""examples/ddp.sbatch, as it stands, on a SLURM of one node whose two GPUs exist only in name."""

import contextlib
import os
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

import reprostate as rs
from reprostate.run import list_snapshots, newest_snapshot, read_starts
from reprostate.snapshot import LOCK, locked
from tests.cluster.programs import Server, output, require, until
from tests.run.training import rows

EXAMPLES = Path(__file__).parents[2] / "examples"
CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=10
StateSaveLocation={home}
SlurmdSpoolDir={home}/spool
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
MessageTimeout=60
KillWait=120
GresTypes=gpu
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=localhost NodeHostname={host} NodeAddr=127.0.0.1 CPUs=1 Gres=gpu:2
PartitionName=low Nodes=ALL Default=YES PriorityTier=1
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
"""


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    require("munged", "mungekey", "slurmctld", "slurmd", "sbatch")
    if os.getuid() or [name for name, it in psutil.net_if_stats().items() if it.isup] != ["lo"]:
        pytest.skip("slurmd needs root, and listens on every interface: run `make cluster` as root")
    home = tmp_path_factory.mktemp("slurm")
    (home / "slurm.conf").write_text(CONFIGURATION.format(home=home, host=socket.gethostname().split(".")[0]))
    (home / "gres.conf").write_text("Name=gpu File=/dev/null,/dev/zero Flags=no_gpu_env\n")
    monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
    output("mungekey", "--create", "--keyfile", home / "munge.key")
    files = [f"--{kind}-file={home}/munge.{kind}" for kind in ("key", "pid", "seed")]
    munged = ["munged", "--foreground", "--force", f"--socket={home}/munge.socket", *files]
    with contextlib.ExitStack() as servers:
        servers.enter_context(Server(munged, home, (home / "munge.socket").exists))
        servers.enter_context(Server(["slurmctld", "-D"], home))
        servers.enter_context(Server(["slurmd", "-D"], home, lambda: output("sinfo", "-ho", "%t") == "idle"))
        yield
        output("scancel", "--user=root")
        until(lambda: not output("squeue", "-h"), "the jobs to end")


def preempt(grace):
    output("scontrol", "update", "PartitionName=low", f"GraceTime={grace}")
    output("sbatch", "--partition=high", "--output=/dev/null", "--wrap=true")


@pytest.mark.timeout(1800)
def test_a_job_that_is_preempted_and_runs_out_of_time_ends_in_the_same_bits(slurm, tmp_path, monkeypatch):
    def training(number):
        starts = read_starts(run)
        assert output("squeue", "-h", "-j", job), Path(f"slurm-{job}.out").read_text()[-2000:]
        return len(starts) > number and latest() > starts[number]["first_step"]

    def latest():
        return max((entry.step or 0 for entry in list_snapshots(run)), default=0)

    def preempt_a_slow_dump():
        """Pruning waits for this lock, for longer than torchrun would by default."""
        (folder := run / "stale").mkdir()
        with locked(f"{folder}/{LOCK}"):
            folder.rename(run / "snapshot/999999")
            preempt(0)
            until(lambda: "PREEMPTION" in Path(f"slurm-{job}.out").read_text(), "the preemption")
            time.sleep(35)
            assert not read_starts(run)[-1]["ended"]

    def run_out_of_time():
        output("scontrol", "update", f"JobId={job}", "TimeLimit=5")
        until(lambda: read_starts(run)[-1]["ended"], "the warning")
        until(lambda: output("squeue", "-h", "-j", job, "-o", "%T") == "PENDING", "the job to requeue itself")
        output("scontrol", "update", f"JobId={job}", "TimeLimit=60")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    Path("examples").symlink_to(EXAMPLES)
    job = output(
        "sbatch", "--parsable", "--nodes=1", "--gpus-per-node=2", "examples/ddp.sbatch", "--steps=9999999"
    )
    run = tmp_path / f"runs/ddp-{job}"
    for number, event in enumerate(
        [preempt_a_slow_dump, lambda: preempt(120), run_out_of_time, (run / "abort.txt").touch]
    ):
        until(lambda number=number: training(number), f"start {number} to train")
        event()
    until(lambda: not output("squeue", "-h", "-j", job), "the job to end")

    starts = read_starts(run)
    assert [start["ended"] for start in starts] == ["SIGTERM"] * 3 + ["aborted"]
    assert [start["first_step"] for start in starts[1:]] == [start["last_step"] for start in starts[:-1]]
    assert "JobState=COMPLETED" in output("scontrol", "show", "job", job)
    launch = ["torchrun", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    output(*launch, "examples/ddp.py", "--out=straight", f"--steps={latest()}", "--every=9999999")
    assert rows(run) == rows("straight")
    ours, theirs = (rs.Snapshot(newest_snapshot(it)).read("model") for it in (run, "straight"))
    assert [it.numpy().tobytes() for it in ours.values()] == [it.numpy().tobytes() for it in theirs.values()]
