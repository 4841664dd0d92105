"""`make demo`: train straight, train under SIGKILLs, and compare. Then have verify find a fault."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
KILLS = (35, 104, 173)  # in the middle of epochs of 23 batches, and between dumps


def train(script, out, kill_at=None, options=()):
    """Run the script, and return its last line. It is killed, with its workers, once it reports that step."""
    command = [sys.executable, HERE / script, "--out", out, *options]
    # One thread, so that the loader's workers have cores of their own.
    variables = {**os.environ, "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, text=True, env=variables, start_new_session=True
    ) as child:
        for line in child.stdout:
            if line == f"step {kill_at}\n":
                os.killpg(child.pid, signal.SIGKILL)
    if child.returncode != (-signal.SIGKILL if kill_at else 0):
        sys.exit(f"{script} ended with status {child.returncode}.")
    return line.strip()


def is_exact(title, script):
    print(f"{title} ({script})")
    with tempfile.TemporaryDirectory() as folder:
        straight = train(script, f"{folder}/straight")
        print(f"  never stopped    {straight}", flush=True)
        for kill_at in (*KILLS, None):
            resumed = train(script, f"{folder}/killed", kill_at)
        print(f"  killed {len(KILLS)} times   {resumed}")
    print("  the same bits\n" if resumed == straight else "  the bits differ\n", flush=True)
    return resumed == straight


def is_exact_on_any_processes(script="replicas.py"):
    print(f"With replicas, on any number of processes ({script})")
    with tempfile.TemporaryDirectory() as folder:
        straight = train(script, f"{folder}/straight")
        print(f"  on 1 process                      {straight}", flush=True)
        for processes, kill_at in (("3", 15), ("1", 35), ("4", None)):
            moved = train(script, f"{folder}/moved", kill_at, ["--processes", processes])
        print(f"  killed on 3 and on 1, ended on 4  {moved}")
    print("  the same bits\n" if moved == straight else "  the bits differ\n", flush=True)
    return moved == straight


def main():
    exact = is_exact("With reprostate", "digits.py")
    is_exact("With the usual torch.save recipe", "digits_torch_save.py")
    exact &= is_exact_on_any_processes()
    print("A script that forgets a variable (forgetful.py), under reprostate verify", flush=True)
    script = [sys.executable, HERE / "forgetful.py", "--out", "{dir}"]
    caught = subprocess.run([sys.executable, "-m", "reprostate", "verify", "--", *script]).returncode == 1
    return 0 if exact and caught else 1


if __name__ == "__main__":
    sys.exit(main())
