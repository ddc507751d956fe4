"""Tests that need a CUDA device. They are skipped without one."""

import pytest
import torch
from support.helpers import (
    CHAPTER_LOSSES,
    FULL_STEP_COUNT,
    TINY,
    assert_close_losses_and_gradients,
    contains_words,
    make_frozen_settings,
    read_log_column,
    run_tiny,
)
from support.processes import make_torchrun_command, run_cli

import train_gpt

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
GPU = dict(device="cuda", shuffle=True, warmup_steps=4, val_fraction=0.2, eval_every=2)


@pytest.mark.parametrize("precision, tolerance", [("fp32", 0.002), ("bf16", 0.02)])
def test_train_reproduces_chapter_losses_on_cuda(shakespeare, precision, tolerance):
    train_gpt.run(input=shakespeare, steps=51, device="cuda", precision=precision, out="a")
    assert read_log_column("a")[::10] == pytest.approx(list(CHAPTER_LOSSES.values()), abs=tolerance)


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("B, grad_accum", [(4, 1), (2, 2)])
def test_train_on_cuda_matches_cpu(B, grad_accum, compile):
    run_tiny(out="a", decay="cosine", **GPU | dict(device="cpu"))
    run_tiny(out="b", decay="cosine", B=B, grad_accum=grad_accum, compile=compile, **GPU)
    for name in ("loss", "val_loss"):
        assert read_log_column("b", name) == pytest.approx(read_log_column("a", name), abs=1e-3)


def test_resume_alternates_between_cuda_and_cpu():
    run_tiny(out="a", steps=8, **GPU)
    run_tiny(out="b", steps=2, **GPU)
    for steps, device in ((4, "cuda"), (6, "cpu"), (8, "cuda")):
        train_gpt.run(resume="b", steps=steps, device=device)
    assert read_log_column("b") == pytest.approx(read_log_column("a"), abs=1e-3)


@pytest.mark.parametrize("compile", [False, True])
def test_run_validates_and_samples_in_bf16(compile, capsys):
    settings = make_frozen_settings(**TINY | GPU)
    run_tiny(**settings, out="a")
    run_tiny(**settings | dict(out="b", precision="bf16", compile=compile, sample_tokens=40))
    assert "sample:" in capsys.readouterr().out
    assert_close_losses_and_gradients("a", "b", loss_tolerance=0.02)


@pytest.mark.parametrize("sampled_softmax", [0, 50257])
def test_muon_on_cuda_matches_cpu(sampled_softmax):
    settings = GPU | dict(optimizer="muon", sampled_softmax=sampled_softmax)
    run_tiny(out="a", steps=FULL_STEP_COUNT + 4, **settings | dict(device="cpu"))
    run_tiny(out="b", steps=3, **settings)
    train_gpt.run(resume="b", steps=FULL_STEP_COUNT + 4)
    assert read_log_column("b") == pytest.approx(read_log_column("a"), abs=1e-3)


@pytest.fixture
def graph_replays(monkeypatch):
    """A list that gains an item for each replay of a CUDA graph."""
    torch.compiler.reset()
    replays = []
    replay = torch.cuda.CUDAGraph.replay

    def record_replay(graph):
        replays.append(id(graph))
        replay(graph)

    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", record_replay)
    return replays


def test_cuda_graphs_resume_with_the_same_dropout_masks(graph_replays):
    settings = GPU | dict(n_layer=1, dropout=0.3, compile=True)
    run_tiny(out="a", steps=10, **settings)
    run_tiny(out="b", steps=5, **settings)
    torch.compiler.reset()
    train_gpt.run(resume="b", steps=10)
    assert graph_replays
    assert read_log_column("b") == pytest.approx(read_log_column("a"), abs=1e-4)


def test_ddp_on_nccl_matches_single_process():
    ranks = min(2, torch.cuda.device_count())
    run_tiny(out="a", **GPU)
    run_cli(TINY | GPU | dict(out="b", B=2 // ranks, grad_accum=2), make_torchrun_command(ranks))
    assert read_log_column("b") == pytest.approx(read_log_column("a"), abs=1e-3)


def test_main_reports_cuda_out_of_memory():
    settings = dict(device="cuda", B=4096, T=1024, stride=1, steps=1, save=False)
    result = run_cli(settings, check=False)
    assert (
        result.returncode == 1
        and contains_words(result.stderr, "B")
        and "Traceback" not in result.stderr
    )
