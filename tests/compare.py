"""Compare train_gpt.py with another version: python tests/compare.py OTHER.py [WORKLOAD ...].

The two run alternately: as a script, imported and under torchrun. The table has their times, and
whether their losses, weights, optimizer state and samples are bit-identical.
"""

import argparse
import csv
import hashlib
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.helpers import SCRIPT, format_flags
from support.processes import make_torchrun_command

WORKLOADS = {
    "default": dict(steps=10, log_every=1),
    "preset": dict(preset="small", steps=50, log_every=1),
    "sample": dict(steps=1, B=1, T=256, lr=0, sample_tokens=200, samples=2, save=False),
    "tokenize": dict(input="large.txt", show_batch=True, T=1),
}
WARMUP_STEPS = 3


@dataclass
class Measurement:
    seconds: float
    peak_bytes: int
    output_hash: str


def make_command(interface, settings):
    if interface == "import":
        return [sys.executable, "-c", f"import train_gpt; train_gpt.run(**{settings})"]

    launcher = make_torchrun_command(2)[:-1] if interface == "torchrun" else [sys.executable]
    return [*launcher, "train_gpt.py", *format_flags(settings)]


def hash_outputs(output, run_directory):
    """Hash the samples or show_batch's rows, and any logged losses and checkpoint tensors."""
    text = re.findall(r"(?ms)^sample:$.*?(?=^best val loss|\Z)|^[^\n]* ----> [^\n]*", output)
    digest = hashlib.sha256(repr(text).encode())
    if run_directory.exists():
        with open(run_directory / "log.csv") as log:
            losses = [(row["loss"], row["val_loss"]) for row in csv.DictReader(log)]
        digest.update(repr(losses).encode())

        checkpoint = torch.load(run_directory / "checkpoint.pt", map_location="cpu", mmap=True)
        for tensors in (checkpoint["model"], *checkpoint["optimizer"]["state"].values()):
            for tensor in tensors.values():
                digest.update(tensor.numpy().tobytes())
    return digest.hexdigest()


def measure_run(workload, settings, interface, directory):
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
    process = subprocess.Popen(make_command(interface, settings), cwd=directory, **pipes)
    lines = [(time.perf_counter(), line) for line in process.stdout]
    _, status, usage = os.wait4(process.pid, 0)
    output = "".join(line for _, line in lines)
    if status:
        sys.exit(output)

    def find_timestamps(prefix):
        return [timestamp for timestamp, line in lines if line.startswith(prefix)]

    if workload == "sample":
        seconds = find_timestamps("sample:")[1] - find_timestamps("sample:")[0]
    elif workload == "tokenize":
        seconds = find_timestamps("loaded")[0] - find_timestamps("reading")[0]
    else:
        step_ms = re.findall(r"(?m)^step .*step time: ([\d.]+)ms", output)
        seconds = statistics.median(map(float, step_ms[WARMUP_STEPS:])) / 1000

    output_hash = hash_outputs(output, Path(directory, "runs/1"))
    shutil.rmtree(Path(directory, "runs"), ignore_errors=True)
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Measurement(seconds, peak_bytes, output_hash)


def compare_versions(workload, settings, interface, directories, round_count):
    runs = {directory: [] for directory in directories}
    for round_index in range(round_count):
        for directory in reversed(directories) if round_index % 2 else directories:
            runs[directory].append(measure_run(workload, settings, interface, directory))

    this, other = (statistics.median(run.seconds for run in runs[d]) for d in directories)
    peaks = " / ".join(f"{max(run.peak_bytes for run in runs[d]) / 1e9:.2f}" for d in directories)
    hashes = {run.output_hash for directory in directories for run in runs[directory]}
    cells = [workload, interface, f"{this:.4g}", f"{other:.4g}", f"{this / other:.2f}", peaks]
    print(f"| {' | '.join(cells)} | {'yes' if len(hashes) == 1 else 'no'} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("workloads", nargs="*", help=f"any of {', '.join(WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--interfaces", nargs="+", default=["script", "import", "torchrun"])
    parser.add_argument("--settings", type=json.loads, default={}, help='such as {"T": 1024}')
    args = parser.parse_args()
    workloads = args.workloads or WORKLOADS

    print(f"{torch.cpu.get_capabilities().get('cpu_name')}; torch {torch.__version__}\n")
    print("| workload | interface | this, s | other, s | this / other | peaks, GB | identical |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    text = SCRIPT.with_name("input.txt").read_bytes()
    with tempfile.TemporaryDirectory() as this, tempfile.TemporaryDirectory() as other:
        for directory, script in ((this, SCRIPT), (other, args.other)):
            shutil.copy(script, Path(directory, "train_gpt.py"))
            Path(directory, "input.txt").write_bytes(text)
            if "tokenize" in workloads:
                with open(Path(directory, "large.txt"), "wb") as file:
                    file.writelines([text] * 160)  # 200 MB

        for workload in workloads:
            settings = WORKLOADS[workload] | args.settings
            for interface in args.interfaces:
                if interface != "torchrun" or workload in ("default", "preset"):
                    compare_versions(workload, settings, interface, [this, other], args.rounds)


if __name__ == "__main__":
    main()
