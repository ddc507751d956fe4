"""Run each benchmark script on a tiny workload. No test depends on the measured times."""

import json
from pathlib import Path

import compare
import pytest
from support.edits import import_patched_script, replace_activation
from support.helpers import SCRIPT, TINY, TINY_ARCHITECTURE, format_flags, run_tiny
from support.processes import run_forked

TINY_WORKLOAD = TINY_ARCHITECTURE | dict(B=1, T=8, device="cpu", precision="fp32", sample_tokens=2)


def run_benchmark_script(filename, *arguments):
    path = str(SCRIPT.parent / "tests" / filename)
    code = f"sys.argv[1:] = {arguments}; runpy.run_path({path!r}, run_name='__main__')"
    return run_forked({}, code).stdout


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


def test_compare_reports_identical_outputs_of_a_copy():
    options = ["--rounds=1", "--interfaces=script", f"--settings={json.dumps(TINY_WORKLOAD)}"]
    (row,) = parse_table_rows(run_benchmark_script("compare.py", str(SCRIPT), "default", *options))
    assert float(row[4]) > 0 and row[-1] == "yes"


def test_compare_hash_detects_different_weights_and_samples():
    run_tiny(out="a")
    import_patched_script(replace_activation("F.gelu(x)")).run(**TINY, out="b")
    outputs = [("sample:\none", "a"), ("sample:\none", "b"), ("sample:\ntwo", "a")]
    assert len({compare.hash_outputs(text, Path(directory)) for text, directory in outputs}) == 3
