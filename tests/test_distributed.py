"""Data parallelism over loopback, under torchrun and with forked ranks."""

import re
import signal
import sys
from pathlib import Path

import pytest
import torch
from support.helpers import (
    FULL_STEP_COUNT,
    SCRIPT,
    TINY,
    assert_same_run,
    contains_words,
    list_filenames,
    parse_eval_loss,
    read_checkpoint,
    read_log_column,
    run_tiny,
)
from support.processes import make_torchrun_command, run_cli, run_forked_ranks, start_cli

import train_gpt

REPORTING_JOB = """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

def report_all_reduce(state, bucket):
    if bucket.is_last():
        t.print_rank0("reduced")
    return allreduce_hook(state, bucket)

class ReportingDDP(t.nn.parallel.DistributedDataParallel):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.register_comm_hook(None, report_all_reduce)

def destroy_and_list_threads(destroy=t.dist.destroy_process_group):
    destroy()
    for path in t.Path("/proc/self/task").glob("*/comm"):
        t.print_rank0(f"thread: {path.read_text().strip()}")

t.nn.parallel.DistributedDataParallel = ReportingDDP
t.dist.destroy_process_group = destroy_and_list_threads
"""


def make_job_with_prelude(code):
    """Return a torchrun command whose two ranks run `code` first, with the script as t."""
    Path("job.py").write_text(
        f"import sys; sys.path.insert(0, {str(SCRIPT.parent)!r})\n"
        f"import train_gpt as t\n{code}\nt.main()\n"
    )
    return [*make_torchrun_command(2)[:-1], "job.py"]


def assert_matches_single_process(output, settings):
    run_tiny(out="single", B=8, **settings)
    for name in ("loss", "val_loss"):
        expected = read_log_column("single", name)
        assert read_log_column("runs/1", name) == pytest.approx(expected, abs=1e-4)
    assert [output.count(text) for text in ("step 0, loss", "sample:", "checkpoint.pt")] == [1] * 3
    assert list_filenames("runs") == ["1"]
    rates = [8 * 8 * 1000 / ms for ms in read_log_column("runs/1", "step_ms")]
    assert read_log_column("runs/1", "tokens_per_sec") == pytest.approx(rates, rel=0.01, abs=1)


def test_torchrun_matches_single_process_reduces_once_per_step_and_stops_its_threads():
    settings = dict(steps=14, shuffle=True, grad_clip=0.5, val_fraction=0.2)  # several epochs
    flags = TINY | settings | dict(B=2, grad_accum=2, sample_tokens=3)
    output = run_cli(flags, make_job_with_prelude(REPORTING_JOB)).stdout
    assert_matches_single_process(output, settings)
    assert output.splitlines().count("reduced") == 14
    if sys.platform == "linux":  # a remaining gloo thread can hang or abort the process
        threads = "".join(re.findall("thread: .*", output))
        assert "python" in threads and "gloo" not in threads


def test_ddp_matches_single_process_if_a_rank_has_no_validation_window():
    settings = dict(steps=14, grad_clip=0.5, val_fraction=0.03)
    output = run_forked_ranks(TINY | settings | dict(sample_tokens=3)).stdout
    assert_matches_single_process(output, settings)


def test_ddp_keeps_muon_in_sync_and_resumes_exactly():
    run_tiny(out="one", optimizer="muon")
    settings = TINY | dict(B=2, optimizer="muon")
    code = "t.torch.save(t.run(**t.parse_flags(None)).state_dict(), f'rank{t.RANK}.pt')"
    run_forked_ranks(settings | dict(out="two"), code)
    assert read_log_column("two") == pytest.approx(read_log_column("one"), abs=1e-4)
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), rtol=0, atol=0)
    settings |= dict(steps=FULL_STEP_COUNT + 3)
    for flags in (dict(out="a", steps=FULL_STEP_COUNT + 1), dict(resume="a"), dict(out="b")):
        run_forked_ranks(settings | dict(dropout=0.2, sampled_softmax=256) | flags)
    assert_same_run("a", "b")


def test_ddp_trains_with_sampled_softmax():
    run_tiny(out="full", steps=FULL_STEP_COUNT + 4)
    settings = TINY | dict(
        out="sampled", steps=FULL_STEP_COUNT + 4, B=1, grad_accum=2, sampled_softmax=50257
    )
    assert run_forked_ranks(settings).stdout.count("using sampled softmax") == 1
    assert read_log_column("sampled") == pytest.approx(read_log_column("full"), abs=1e-3)


def test_resume_after_sigint_accepts_other_world_size(run_expecting_error):
    settings = TINY | dict(out="a", B=2, steps=10**6, shuffle=True, log_every=1)
    with start_cli(settings, ready_prefix="step 3,", program=make_torchrun_command(2)) as job:
        job.send_signal(signal.SIGINT)
        assert "saved a/checkpoint.pt" in job.stdout.read()
    step_count = read_checkpoint("a")["step"]
    assert contains_words(run_expecting_error({}, resume="a"), "B", "grad_accum", 4)
    train_gpt.run(resume="a", B=4, steps=step_count + 3)
    run_forked_ranks(dict(resume="a", B=2, steps=step_count + 6))
    run_tiny(out="b", shuffle=True, steps=step_count + 6)
    assert read_log_column("a") == pytest.approx(read_log_column("b"), abs=1e-4)


def test_error_on_one_rank_terminates_job():
    code = "if t.RANK: t.DataLoaderLite.next_batch = lambda _: t.require(False, 'rank 1 broke')"
    result = run_forked_ranks(TINY, f"{code}\nt.main()", check=False)
    assert result.returncode and "error: rank 1 broke" in result.stderr


def test_evaluate_loss_is_independent_of_world_size(capsys):
    run_tiny(out="a", val_fraction=0.3)
    settings = dict(init_from="a", steps=0, val_fraction=0.3, precision="fp32", device="cpu")
    train_gpt.run(**settings)
    expected = parse_eval_loss(capsys.readouterr().out)
    assert parse_eval_loss(run_forked_ranks(settings).stdout) == pytest.approx(expected, abs=1e-5)
