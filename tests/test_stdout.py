"""The progress lines, and printing in an ASCII locale."""

import os
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from support.edits import import_patched_script
from support.helpers import TINY, run_tiny
from support.processes import run_cli

import train_gpt


def test_print_rank0_replaces_control_codes(capsys):
    train_gpt.print_rank0("a\x1b[2J\r\tb\udcff")
    assert capsys.readouterr().out == "a�[2J�\tb�\n"


def test_run_samples_and_copies_script_in_ascii_locale():
    ascii_locale = dict(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    script = import_patched_script(prompt="Grüße").__file__
    settings = TINY | dict(out="a", sample_tokens=2)
    output = run_cli(settings, [sys.executable, script], env=os.environ | ascii_locale).stdout
    assert "sample:\nGr??e" in output
    assert Path("a/script.py").read_bytes() == Path(script).read_bytes()


def test_train_prints_parameter_count_and_eta(monkeypatch, add_pre_forward_hook, capsys):
    run_tiny(out="a", steps=2)
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.seconds)
    add_pre_forward_hook(
        lambda model, _: setattr(clock, "seconds", clock.seconds + 40 * model.training)
    )
    capsys.readouterr()
    train_gpt.run(resume="a", steps=5, log_every=1)

    output = capsys.readouterr().out
    assert re.findall("eta: (.*)", output) == ["0:01:20", "0:00:40", "0:00:00"]
    parameter_count = (50257 + 32 + 2) * 16 + 2 * (12 * 16 + 13) * 16
    assert f"\n{parameter_count:,} parameters\n" in output
