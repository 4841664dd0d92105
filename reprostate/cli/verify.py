"""`reprostate verify`."""

import json
import re
import sys
import traceback
from typing import IO

import click
from rich.console import Console
from rich.text import Text

from ..verify import EXIT_STATUS, Kills, Report, verify_command
from .supervising import interrupted_once, shown_progress

_COLOURS = {0: "bold green", 1: "bold red", 2: "bold yellow"}
_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _kills(context: object, option: object, text: str | None) -> Kills:
    if text is None:
        return None
    if text.strip().lower() == "all":
        return "all"
    if not re.fullmatch(r"\s*0*[1-9][0-9]{0,8}\s*", text):
        raise click.BadParameter(f"give a number from 1 up, or all; not {text!r}.")
    return int(text)


def _ranks(context: object, option: object, text: str | None) -> list[int]:
    words = (text or "").replace(",", " ").split()
    if text is not None and not (words and all(re.fullmatch(r"0*[1-9][0-9]{0,3}", it) for it in words)):
        raise click.BadParameter(f"give numbers of processes, as in 1,2,3; not {text!r}.")
    return list(dict.fromkeys(map(int, words)))


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "--json",
    "json_file",
    type=click.File("w", lazy=False),
    metavar="FILE",
    help="Also write the result as JSON; with -, print only that.",
)
@click.option(
    "--steps", type=click.IntRange(min=1), metavar="N", help="End each run at its first dump from step N on."
)
@click.option(
    "--kills",
    callback=_kills,
    metavar="N|all",
    help="Restart from this many of the dumps. By default, from those where something could be lost.",
)
@click.option(
    "--ranks",
    callback=_ranks,
    metavar="N,N...",
    help="Also ask whether the bits are the same with each of these numbers of processes for {ranks}.",
)
@click.option(
    "--timeout",
    type=click.FloatRange(min=0, min_open=True),
    default=600,
    show_default=True,
    metavar="SECONDS",
    help="The longest that one launch of the command may take.",
)
@click.argument("command", nargs=-1, required=True)
def verify(
    json_file: IO[str] | None,
    steps: int | None,
    kills: Kills,
    ranks: list[int],
    timeout: float,
    command: tuple[str, ...],
) -> None:
    """Prove that a script resumes exactly, or name what breaks it.

    COMMAND is run several times, unmodified, with a fresh folder for {dir}. It must dump into that
    folder, and resume from it by itself. The exit status is 0 (identical), 1 (differs) or 2 (could
    not tell).

    \b
    reprostate verify -- python train.py --out {dir}
    """
    try:
        with interrupted_once(), shown_progress() as progress:
            report = verify_command(
                command, timeout=timeout, steps=steps, kills=kills, ranks=ranks, progress=progress
            )
    except KeyboardInterrupt:
        report = Report("inconclusive", "verify was interrupted")
    except Exception:  # Python's own status would be 1, which means "differs"
        report = Report("inconclusive", "verify itself failed", output=traceback.format_exc())
    if json_file:
        json_file.write(json.dumps(report.as_json(), indent=2) + "\n")
        json_file.flush()
    if not json_file or json_file.name != "<stdout>":
        text = Text(_CONTROL.sub("", str(report)).encode(errors="replace").decode())
        text.stylize(_COLOURS[EXIT_STATUS[report.verdict]], 0, len(report.verdict))
        Console(soft_wrap=True).print(text)
    sys.exit(EXIT_STATUS[report.verdict])
