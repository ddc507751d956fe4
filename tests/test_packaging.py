"""The installed command."""

import os
import subprocess
import sys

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
