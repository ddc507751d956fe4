"""Installing and importing the script, with and without its optional dependencies."""

import ast
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from support.helpers import SCRIPT, TINY, TINY_ARCHITECTURE, read_log_column
from support.processes import run_cli, run_forked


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


@pytest.mark.parametrize("file", [None, "cell.py", "Untitled-1"])
def test_script_runs_in_notebook_cell(file):
    """sys.argv holds the kernel's flags. Only VS Code sets __file__, and it may not be saved."""
    source = SCRIPT.read_text()
    for name, value in dict(n_layer=1, n_head=1, n_embd=8, T=8, steps=2).items():
        source = re.sub(rf"(?m)^(    {name}: int = )\d+", rf"\g<1>{value}", source)
    Path("cell.py").write_text(source)
    Path("text.txt").rename("input.txt")
    namespace = dict(__name__="__main__") | (dict(__file__=file) if file else {})
    kernel_flags = "sys.argv = ['ipykernel_launcher.py', '--f=kernel.json']"
    run_forked({}, f"{kernel_flags}; exec(open('cell.py').read(), {namespace})")
    assert len(read_log_column("runs/1")) == 2


HIDE_EXTRAS = "sys.modules.update(transformers=None, matplotlib=None)"


WITHOUT_EXTRAS = f"{HIDE_EXTRAS}; runpy.run_path(t.__file__, run_name='__main__')"


@pytest.mark.parametrize(
    "settings, package",
    [
        (dict(plot=True), "matplotlib"),
        (dict(export="hf"), "transformers"),
        (dict(init_from="a/b"), "transformers"),
    ],
)
def test_main_reports_missing_extra(settings, package):
    result = run_forked(TINY | settings, WITHOUT_EXTRAS, check=False)
    assert f"pip install {package}" in result.stderr and len(result.stderr.splitlines()) == 1
    assert not Path("runs").exists()


def test_import_needs_no_extras_and_has_no_side_effects():
    code = (
        f"import sys; {HIDE_EXTRAS}; from train_gpt import *; print('imported'); help('train_gpt')"
    )
    environment = os.environ | dict(PYTHONPATH=str(SCRIPT.parent))
    result = run_cli({}, [sys.executable, "-c", code], env=environment)
    assert result.stdout.startswith("imported\n") and "class DataLoaderLite" in result.stdout
    assert result.stderr == "" and os.listdir() == ["text.txt"]


def test_run_trains_resumes_and_samples_without_extras():
    run_forked(TINY | dict(out="a"), WITHOUT_EXTRAS)
    assert (
        "sample:" in run_forked(dict(resume="a", steps=7, sample_tokens=2), WITHOUT_EXTRAS).stdout
    )
