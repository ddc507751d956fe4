"""The defaults are the chapter's experiment."""

import inspect
import os
import random
import re
import time
from dataclasses import dataclass
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from support.helpers import (
    CHAPTER_LOSSES,
    CPU,
    TINY_ARCHITECTURE,
    make_tiny_model,
    read_checkpoint,
    read_log_column,
    run_reference_loop,
    run_tiny,
)
from support.processes import run_forked
from torch import nn

import train_gpt
from train_gpt import GPT, DataLoaderLite, GPTConfig


@pytest.mark.parametrize("precision, tolerance", [("fp32", 0.002), ("auto", 0.02)])
def test_train_reproduces_chapter_losses(shakespeare, precision, tolerance):
    capabilities = torch.cpu.get_capabilities()
    has_native_bf16 = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    if precision == "auto" and not (has_native_bf16 or torch.cuda.is_available()):
        pytest.skip("auto is fp32 on this machine")
    output = run_forked(
        dict(input=shakespeare, steps=11, precision=precision, save=False, sample_tokens=0)
    ).stdout
    assert "loaded 338025 tokens\n1 epoch = 660 batches\n" in output
    losses = [float(loss) for loss in re.findall(r"step \d+, loss: ([\d.]+)", output)]
    assert losses == pytest.approx([CHAPTER_LOSSES[0], CHAPTER_LOSSES[10]], abs=tolerance)


def test_chapter_listing_runs_unchanged_after_import(chapter, monkeypatch, capsys):
    listing = chapter[chapter.index("import tiktoken") : chapter.index("using device: cuda")]
    monkeypatch.setattr(train_gpt, "GPTConfig", partial(GPTConfig, n_layer=1, n_head=1, n_embd=8))
    namespace = dict(range=lambda steps: range(min(steps, 11)))
    exec(f"from train_gpt import GPT, GPTConfig, DataLoaderLite\n{listing}", namespace)
    losses = [float(loss) for loss in re.findall(r"loss: ([\d.]+)", capsys.readouterr().out)]

    monkeypatch.setattr(train_gpt, "GPTConfig", GPTConfig)
    train_gpt.run(n_layer=1, n_head=1, n_embd=8, steps=11, out="a", **CPU)
    assert losses == pytest.approx(read_log_column("a")[::10], abs=1e-4)


def test_gpt_source_is_self_contained():
    notebook = dict(dataclass=dataclass, torch=torch, nn=nn, F=nn.functional, Tensor=torch.Tensor)
    for name in ("GPTConfig", "CausalSelfAttention", "MLP", "Block", "GPT"):
        exec(inspect.getsource(getattr(train_gpt, name)), notebook)

    model, x = make_tiny_model(), torch.randint(50257, (2, 8))
    copied = notebook["GPT"](notebook["GPTConfig"](**TINY_ARCHITECTURE))
    copied.load_state_dict(model.state_dict())
    assert torch.equal(copied(x, x)[1], model(x, x)[1])


def test_train_matches_reference_loop():
    torch.manual_seed(42)
    model, loader = GPT(GPTConfig(**TINY_ARCHITECTURE)), DataLoaderLite(4, 8)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    losses, _ = run_reference_loop(model, loader, optimizer, 8)
    assert (
        model(loader.next_batch()[0])[0].shape == (4, 8, 50257)
        and loader.tokens.dtype == torch.int64
    )
    train_gpt.run(**TINY_ARCHITECTURE, T=8, steps=8, device="cpu", precision="fp32", out="a")
    assert read_log_column("a") == pytest.approx(losses, abs=1e-5)


def test_gpt_default_parameter_count_is_gpt2_small():
    with torch.device("meta"):
        assert sum(p.numel() for p in GPT(GPTConfig()).parameters()) == 124_439_808


def test_gpt_forward_is_causal():
    model, x = make_tiny_model(), torch.randint(50257, (1, 12))
    before = model(x)[0]
    for t in range(12):
        changed = x.clone()
        changed[0, t] = (x[0, t] + 1) % 50257
        after = model(changed)[0]
        assert torch.equal(after[:, :t], before[:, :t])
        assert not torch.equal(after[:, t], before[:, t])


def test_next_batch_matches_chapter_loader():
    rng = random.Random(0)
    for _ in range(300):
        B, T = rng.randint(1, 4), rng.randint(1, 6)
        n = B * T + rng.randint(1, 40)
        loader, position = DataLoaderLite(B, T, torch.arange(n).to(torch.uint16)), 0
        for _ in range(45):
            x, y = loader.next_batch()
            assert x.dtype == y.dtype == torch.int64 and x.shape == y.shape == (B, T)
            assert x.flatten().tolist() == list(range(position, position + B * T))
            assert torch.equal(y, x + 1)
            position += B * T
            if position + B * T + 1 > n:
                position = 0
            assert loader.current_position == position


def test_step_time_covers_only_step_and_synchronize(monkeypatch):
    """Only the patched functions advance the fake clock, each by a different power of ten."""
    now = [0.0]

    def add_duration(seconds, owner, name):
        function = getattr(owner, name)

        def call_with_duration(*args):
            now[0] += seconds
            return function(*args)

        monkeypatch.setattr(owner, name, call_with_duration)

    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    add_duration(1, DataLoaderLite, "next_batch")
    add_duration(10, torch.cpu, "synchronize")
    add_duration(100, GPT, "eval")
    add_duration(1000, torch, "save")
    run_tiny(out="a", steps=3, grad_accum=2, val_fraction=0.2, eval_every=1, save_every=1)
    assert read_log_column("a", "step_ms") == [11000] * 3
    assert read_log_column("a", "tokens_per_sec") == [round(4 * 2 * 8 / 11)] * 3


@pytest.mark.parametrize(
    "cuda, mps, expected", [(True, True, "cuda"), (False, True, "mps"), (False, False, "cpu")]
)
def test_pick_device_prefers_cuda_then_mps(cuda, mps, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: cuda)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    assert train_gpt.pick_device("auto") == expected


def test_run_resolves_device_and_precision_once_and_saves_auto(monkeypatch):
    for name in ("pick_device", "pick_precision"):
        monkeypatch.setattr(train_gpt, name, Mock(wraps=getattr(train_gpt, name)))
    run_tiny(out="a", device="auto", precision="auto", optimizer="muon", val_fraction=0.2)
    assert train_gpt.pick_device.call_count == train_gpt.pick_precision.call_count == 1
    settings = read_checkpoint("a")["settings"]
    assert settings["device"] == settings["precision"] == "auto"


@pytest.mark.skipif(
    "TINY_SHAKESPEARE" in os.environ, reason="the chapter's losses test the same run"
)
def test_default_run_matches_released_losses():
    """The expected losses are the released script's, in fp32."""
    output = run_forked(
        dict(steps=3, log_every=1, precision="fp32", save=False, sample_tokens=0)
    ).stdout
    losses = [float(loss) for loss in re.findall(r"step \d+, loss: ([\d.]+)", output)]
    assert losses == pytest.approx([10.956345, 9.784568, 9.094673], abs=1e-4)


def test_bundled_text_has_released_token_count(capsys):
    DataLoaderLite(4, 128)
    assert "loaded 391483 tokens\n1 epoch = 764 batches\n" in capsys.readouterr().out
