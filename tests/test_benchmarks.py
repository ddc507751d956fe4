"""Run each benchmark script on a tiny workload. No test depends on the measured times."""

import json
import sys

import pytest
from support.edits import import_patched_script, replace_activation
from support.helpers import SCRIPT, TINY_ARCHITECTURE, format_flags, run_cli

TINY_WORKLOAD = TINY_ARCHITECTURE | dict(B=1, T=8, device="cpu", precision="fp32", sample_tokens=2)


def run_benchmark_script(filename, *arguments):
    program = [sys.executable, str(SCRIPT.parent / "tests" / filename), *arguments]
    return run_cli({}, program).stdout


def parse_table_rows(output):
    rows = [line.strip("| ").split(" | ") for line in output.splitlines() if line.startswith("|")]
    return rows[2:]


def test_benchmark_times_train_gpt_and_baseline():
    flags = format_flags(TINY_WORKLOAD)
    rows = parse_table_rows(run_benchmark_script("benchmark.py", "fp32", "--rounds=1", *flags))
    assert [row[1] for row in rows] == ["train_gpt", "chapter"]
    assert all(float(row[2]) > 0 for row in rows)


@pytest.mark.parametrize(
    "job, implementation",
    [
        ("step", "lower bound"),
        ("step", "transformers"),
        ("sample", "train_gpt"),
        ("tokenize", "train_gpt"),
    ],
)
def test_benchmark_worker_prints_time_and_peak_memory(job, implementation):
    flags = format_flags(TINY_WORKLOAD | dict(steps=1, input="text.txt"))
    output = run_benchmark_script("benchmark_worker.py", job, implementation, *flags)
    assert output.count("time: ") == output.count("peak bytes: ") == 1


@pytest.mark.parametrize(
    "edits, identical", [([], "yes"), ([replace_activation("F.gelu(x)")], "no")]
)
def test_compare_detects_different_outputs(edits, identical):
    other = import_patched_script(*edits).__file__
    options = ["--rounds=1", "--interfaces=script", f"--settings={json.dumps(TINY_WORKLOAD)}"]
    (row,) = parse_table_rows(run_benchmark_script("compare.py", other, "default", *options))
    assert float(row[4]) > 0 and row[-1] == identical
