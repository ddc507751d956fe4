"""The installed command, and the required Python version."""

import ast
import os
import runpy
import subprocess
import sys

import pytest
from support.helpers import SCRIPT, TINY_ARCHITECTURE, run_cli


def test_installed_command_trains_on_bundled_input(tmp_path):
    target = tmp_path / "site"
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", target]
    subprocess.run([*pip, SCRIPT.parent], check=True)
    env = os.environ | dict(PYTHONPATH=str(target))
    output = run_cli(
        TINY_ARCHITECTURE | dict(T=8, steps=2), [str(target / "bin/train-gpt")], env=env
    ).stdout
    assert f"reading {target}/train_gpt/input.txt" in output and "step 1, loss" in output


def test_older_python_gets_required_version_before_any_dependency(monkeypatch):
    ast.parse(SCRIPT.read_text("utf-8"), feature_version=(3, 10))
    monkeypatch.setattr(sys, "version_info", (3, 13, 0))
    monkeypatch.setitem(sys.modules, "numpy", None)
    with pytest.raises(SystemExit, match=r"Python 3\.15"):
        runpy.run_path(SCRIPT)
