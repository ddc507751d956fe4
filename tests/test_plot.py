"""The plot of a run's losses."""

import os
from pathlib import Path

from support.helpers import TINY, contains_words, run_cli, run_tiny


def test_run_rejects_broken_matplotlib_before_training():
    environment = os.environ | dict(MPLBACKEND="backend_of_another_environment")
    result = run_cli(TINY | dict(plot=True), check=False, env=environment)
    (line,) = result.stderr.splitlines()
    assert contains_words(line, "plot", "backend_of_another_environment") and not result.stdout


def test_plot_rejects_unreadable_log(run_expecting_error):
    run_tiny(out="a", steps=1)
    Path("a/log.csv").write_text(Path("a/log.csv").read_text(), "utf-16")
    assert "a/log.csv" in run_expecting_error({}, resume="a", plot=True)
