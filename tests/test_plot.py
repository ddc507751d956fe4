"""The plot of a run's losses."""

from pathlib import Path

from support.helpers import TINY, contains_words, run_tiny
from support.processes import run_forked

import train_gpt


def test_run_rejects_broken_matplotlib_before_training():
    environment = dict(MPLBACKEND="backend_of_another_environment")
    result = run_forked(TINY | dict(plot=True), check=False, environments=[environment])
    (line,) = result.stderr.splitlines()
    assert contains_words(line, "plot", "backend_of_another_environment") and not result.stdout


def test_plot_rejects_unreadable_log(run_expecting_error):
    run_tiny(out="a", steps=1)
    Path("a/log.csv").write_text(Path("a/log.csv").read_text(), "utf-16")
    assert "a/log.csv" in run_expecting_error({}, resume="a", plot=True)


def test_plot_ignores_byte_order_mark_and_crlf():
    run_tiny(out="a", plot=True, val_fraction=0.2)
    expected = Path("a/loss.png").read_bytes()
    Path("a/loss.png").unlink()
    Path("a/log.csv").write_text(Path("a/log.csv").read_text(), "utf-8-sig", newline="\r\n")
    train_gpt.run(resume="a", plot=True)
    assert Path("a/loss.png").read_bytes() == expected


def test_run_writes_plot():
    run_tiny(out="a", plot=True, val_fraction=0.2)
    assert Path("a/loss.png").read_bytes().startswith(b"\x89PNG")
