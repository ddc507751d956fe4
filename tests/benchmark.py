"""Time train_gpt.py against baselines: python tests/benchmark.py [WORKLOAD ...] [--rounds N].

The implementations alternate, each in a new process. Other flags, such as --device, go to all.
"""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parent.parent))
import train_gpt

STOCK_IMPLEMENTATIONS = ("train_gpt", "stock", "stock allocator", "stock compiled")
ALL_IMPLEMENTATIONS = (
    *STOCK_IMPLEMENTATIONS,
    "train_gpt compiled",
    "chapter",
    "transformers",
    "transformers compiled",
    "lower bound",
)


@dataclass
class Workload:
    flags: str
    implementations: tuple = STOCK_IMPLEMENTATIONS
    job: str = "step"  # or: startup (launch to the end of step 0), total, sample, tokenize
    repeat_count: int = 5  # steps or samples in a process, after the warmup


WORKLOADS = {
    "default": Workload("", ALL_IMPLEMENTATIONS),
    "T1024": Workload("--T 1024", (*STOCK_IMPLEMENTATIONS, "lower bound"), repeat_count=2),
    "small": Workload(
        "--n-layer 4 --n-head 4 --n-embd 128 --B 16 --T 64",
        (*STOCK_IMPLEMENTATIONS, "lower bound"),
        repeat_count=15,
    ),
    "preset": Workload(
        "--preset small --val-fraction 0", ("train_gpt", "lower bound"), repeat_count=30
    ),
    "total": Workload("", ("train_gpt", "chapter"), "total"),
    "startup": Workload(
        "--steps 1 --no-save --sample-tokens 0", ("train_gpt", "chapter"), "startup"
    ),
    "sample": Workload(
        "--sample-tokens 200", ("train_gpt", "transformers", "transformers static"), "sample", 1
    ),
    "fp32": Workload("--precision fp32", ("train_gpt", "chapter")),
    "B1": Workload("--B 1"),
    "T37": Workload("--T 37"),
    "layers2": Workload("--n-layer 2"),
    "layers24": Workload("--n-layer 24", repeat_count=3),
    "text": Workload("--input large.txt", ("train_gpt", "chapter"), "tokenize"),
}
GPU_WORKLOADS = {
    f"B{B}": Workload(f"--T 1024 --B {B}", ("train_gpt compiled", "stock compiled", "lower bound"))
    for B in (16, 32, 64)
}


def measure_process(workload, name, extra_flags, is_gpu):
    """Run one process. Return its times in seconds and its peak bytes, or None if it failed."""
    warmup_count = 5 if is_gpu else 1
    flags = workload.flags.split() + extra_flags
    if workload.job in ("step", "sample"):
        flags += [f"--steps={warmup_count + workload.repeat_count * (10 if is_gpu else 1)}"]
    if workload.job == "step":
        flags += ["--log-every=1", "--no-save", "--sample-tokens=0"]
    program = [
        sys.executable,
        Path(__file__).with_name("benchmark_worker.py"),
        workload.job,
        name,
        *flags,
    ]
    with tempfile.TemporaryDirectory() as directory:
        if workload.job == "tokenize":  # 200 MB
            with open(Path(directory, "large.txt"), "wb") as file:
                file.writelines([train_gpt.SCRIPT.with_name("input.txt").read_bytes()] * 160)
        start = time.perf_counter()
        pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace")
        with subprocess.Popen(program, cwd=directory, **pipes) as process:
            lines = [(time.perf_counter() - start, line) for line in process.stdout]
        total_seconds = time.perf_counter() - start
    if process.returncode:
        print(f"{name} failed: {lines[-1][1] if lines else process.returncode}", file=sys.stderr)
        return None
    matches = [
        (timestamp, re.search(r"^(?:step .*)?time: ([\d.]+)ms", line)) for timestamp, line in lines
    ]
    timestamps, times = zip(
        *[(timestamp, float(m[1]) / 1000) for timestamp, m in matches if m], strict=True
    )
    times_by_job = {"total": [total_seconds], "startup": timestamps[:1], "tokenize": times}
    peak_bytes = next(int(line.split()[-1]) for _, line in lines if line.startswith("peak bytes:"))
    return times_by_job.get(workload.job, times[warmup_count:]), peak_bytes


def get_processor_name(device):
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities().get('cpu_name')}, {torch.get_num_threads()} threads"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS | GPU_WORKLOADS)}")
    parser.add_argument("--rounds", type=int, default=3)
    args, extra_flags = parser.parse_known_args()
    settings = train_gpt.make_settings(train_gpt.parse_flags(extra_flags))
    device = torch.device(train_gpt.pick_device(settings.device))
    is_gpu = device.type == "cuda"
    workloads = WORKLOADS | GPU_WORKLOADS if is_gpu else WORKLOADS
    if unknown := set(args.workloads) - set(workloads):
        parser.error(f"no such workload on {device}: {', '.join(unknown)}")
    train_gpt.load_tokenizer(settings.tokenizer)  # excludes any download from the timings

    print(f"{get_processor_name(device)}; torch {torch.__version__}\n")
    print("| workload | implementation | median, s | spread, s | peak, GB | time / train_gpt |")
    print("| --- | --- | --- | --- | --- | --- |")
    for workload_name in args.workloads or workloads:
        workload = workloads[workload_name]
        names = [
            *workload.implementations,
            *["stock graphs"] * (is_gpu and workload_name == "default"),
        ]
        results = {name: [] for name in names}
        for round_index in range(args.rounds):
            for name in reversed(names) if round_index % 2 else names:
                results[name].append(measure_process(workload, name, extra_flags, is_gpu))
        medians = {}
        for name, runs in results.items():
            if None in runs:
                print(f"| {workload_name} | {name} | failed | | | |")
                continue
            times = [seconds for run in runs for seconds in run[0]]
            medians[name] = statistics.median(times)
            ratio = medians[name] / medians.get(names[0], float("nan"))
            print(
                f"| {workload_name} | {name} | {medians[name]:.4g} "
                f"| {min(times):.4g}-{max(times):.4g} "
                f"| {max(run[1] for run in runs) / 1e9:.2f} | {ratio:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
