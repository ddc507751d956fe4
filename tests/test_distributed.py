"""Real torchrun jobs, over loopback."""

import signal
from pathlib import Path

import pytest
import torch
from support.helpers import (
    FULL_STEP_COUNT,
    SCRIPT,
    TINY,
    assert_same_run,
    contains_words,
    make_torchrun_command,
    parse_eval_loss,
    read_checkpoint,
    read_log_column,
    run_cli,
    run_tiny,
    start_cli,
)

import train_gpt


@pytest.mark.parametrize("shuffle, B, grad_accum", [(False, 4, 1), (True, 2, 2)])
def test_ddp_matches_single_process_losses(shuffle, B, grad_accum):
    # Several epochs, and a validation split of one window, which leaves rank 1 none.
    common = dict(steps=14, shuffle=shuffle, grad_clip=0.5, val_fraction=0.2 if shuffle else 0.03)
    run_tiny(out="one", B=8, **common)
    settings = TINY | common | dict(B=B, grad_accum=grad_accum, sample_tokens=3)
    output = run_cli(settings, make_torchrun_command(2)).stdout
    for name in ("loss", "val_loss"):
        assert read_log_column("runs/1", name) == pytest.approx(
            read_log_column("one", name), abs=1e-4
        )
    assert (
        output.count("step 0, loss")
        == output.count("sample:")
        == output.count("checkpoint.pt")
        == 1
    )
    assert [path.name for path in Path("runs").iterdir()] == ["1"]
    rates = [8 * 8 * 1000 / ms for ms in read_log_column("runs/1", "step_ms")]
    assert read_log_column("runs/1", "tokens_per_sec") == pytest.approx(rates, rel=0.01, abs=1)


def test_ddp_keeps_muon_in_sync_and_resumes_exactly():
    run_tiny(out="one", optimizer="muon")
    settings = TINY | dict(B=2, optimizer="muon")
    prelude = "run = t.run\n"
    prelude += "t.run = lambda **s: t.torch.save(run(**s).state_dict(), f'rank{t.RANK}.pt')"
    run_cli(settings | dict(out="two"), make_job_with_prelude(prelude))
    assert read_log_column("two") == pytest.approx(read_log_column("one"), abs=1e-4)
    torch.testing.assert_close(torch.load("rank0.pt"), torch.load("rank1.pt"), rtol=0, atol=0)
    settings |= dict(steps=FULL_STEP_COUNT + 3)
    for flags in (dict(out="a", steps=FULL_STEP_COUNT + 1), dict(resume="a"), dict(out="b")):
        run_cli(settings | dict(dropout=0.2, sampled_softmax=256) | flags, make_torchrun_command(2))
    assert_same_run("a", "b")


def test_ddp_trains_with_sampled_softmax():
    run_tiny(out="full", steps=FULL_STEP_COUNT + 4)
    settings = TINY | dict(
        out="sampled", steps=FULL_STEP_COUNT + 4, B=1, grad_accum=2, sampled_softmax=50257
    )
    assert run_cli(settings, make_torchrun_command(2)).stdout.count("using sampled softmax") == 1
    assert read_log_column("sampled") == pytest.approx(read_log_column("full"), abs=1e-3)


def test_resume_after_sigint_accepts_other_world_size(run_expecting_error):
    settings = TINY | dict(out="a", B=2, steps=10**6, shuffle=True, log_every=1)
    with start_cli(settings, ready_prefix="step 3,", program=make_torchrun_command(2)) as job:
        job.send_signal(signal.SIGINT)
        assert "saved a/checkpoint.pt" in job.stdout.read()
    result = read_checkpoint("a")["step"]
    assert contains_words(run_expecting_error({}, resume="a"), "B", "grad_accum", 4)
    train_gpt.run(resume="a", B=4, steps=result + 3)
    run_cli(dict(resume="a", B=2, steps=result + 6), make_torchrun_command(2))
    run_tiny(out="b", shuffle=True, steps=result + 6)
    assert read_log_column("a") == pytest.approx(read_log_column("b"), abs=1e-4)


def make_job_with_prelude(code):
    """Two ranks that run `code` before the command."""
    Path("job.py").write_text(
        f"import sys; sys.path.insert(0, {str(SCRIPT.parent)!r})\n"
        f"import train_gpt as t\n{code}\nt.main()\n"
    )
    return [*make_torchrun_command(2)[:-1], "job.py"]


def test_error_on_one_rank_terminates_job():
    code = "if t.RANK: t.DataLoaderLite.next_batch = lambda _: t.require(False, 'rank 1 broke')"
    result = run_cli(TINY, make_job_with_prelude(code), check=False)
    assert result.returncode and "error: rank 1 broke" in result.stderr


def test_ddp_all_reduces_gradients_once_per_update():
    code = """
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
def report_all_reduce(state, bucket):
    if bucket.is_last():
        t.print_rank0("reduced")
    return allreduce_hook(state, bucket)
class ReportingDDP(t.nn.parallel.DistributedDataParallel):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.register_comm_hook(None, report_all_reduce)
t.nn.parallel.DistributedDataParallel = ReportingDDP
"""
    output = run_cli(TINY | dict(B=1, grad_accum=3, steps=4), make_job_with_prelude(code)).stdout
    assert output.splitlines().count("reduced") == 4


def test_evaluate_loss_is_independent_of_world_size(capsys):
    run_tiny(out="a", val_fraction=0.3)
    settings = dict(init_from="a", steps=0, val_fraction=0.3, precision="fp32", device="cpu")
    train_gpt.run(**settings)
    expected = parse_eval_loss(capsys.readouterr().out)
    assert parse_eval_loss(run_cli(settings, make_torchrun_command(2)).stdout) == pytest.approx(
        expected, abs=1e-5
    )


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="needs Linux")
def test_destroy_process_group_stops_gloo_threads():
    """A remaining gloo thread can intermittently hang or abort the process."""
    code = """
def destroy_and_list_threads(destroy=t.dist.destroy_process_group):
    destroy()
    t.os.system(f"cat /proc/{t.os.getpid()}/task/*/comm")
t.dist.destroy_process_group = destroy_and_list_threads
"""
    output = run_cli(TINY, make_job_with_prelude(code)).stdout
    threads = output.split("saved")[1]
    assert "python" in threads and "gloo" not in threads
