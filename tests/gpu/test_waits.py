"""Each place where the package waits for a GPU is needed, and some test would miss it."""

import ast
from pathlib import Path

import pytest

import reprostate
from tests.gpu.scenes import SCENES
from tests.gpu.simulated import on_gpus

WAITS = {"synchronize", "wait_stream", "wait_event", "record_event", "record_stream"}


def waits():
    for file in sorted(Path(reprostate.__file__).parent.rglob("*.py")):
        text = file.read_text()
        for node in ast.walk(ast.parse(text)) if any(name in text for name in WAITS) else ():
            if isinstance(node, ast.Call) and getattr(node.func, "attr", None) in WAITS:
                site = str(file), range(node.lineno, node.end_lineno + 1)
                yield pytest.param(site, id=f"{file.stem}:{node.lineno}:{node.func.attr}")


@pytest.mark.parametrize("scene", SCENES)
def test_with_every_wait_the_values_are_right(scene, tmp_path):
    on_gpus(scene, tmp_path)


@pytest.mark.parametrize("site", list(waits()))
def test_without_any_one_wait_some_value_is_wrong(site, tmp_path):
    with pytest.raises(AssertionError, match="wrong values"):
        for scene in SCENES:
            on_gpus(scene, tmp_path, skipped=site)


def test_the_search_finds_the_waits_of_each_part():
    assert {it.id.split(":")[0] for it in waits()} >= {"accelerator", "device", "reader", "writer"}
