"""Validation, optimizer settings, gradient accumulation and the log."""

import json
import re
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support.edits import UNTIED_HEAD, import_patched_script
from support.helpers import (
    SCRIPT,
    TINY,
    TINY_ARCHITECTURE,
    assert_same_run,
    contains_words,
    read_checkpoint,
    read_log_column,
    run_tiny,
)

import train_gpt
from train_gpt import Settings


@pytest.mark.parametrize("windows", [{}, dict(stride=1), dict(stride=3, shuffle=True)])
def test_make_loader_excludes_validation_split(windows):
    settings = Settings(B=1, T=5, val_fraction=0.25, **windows)
    loader = train_gpt.make_loader(torch.arange(100), settings)
    assert 70 <= max(loader.next_batch()[1].max() for _ in range(200)) < 75


def test_validation_uses_evenly_spaced_windows(tokenizer, capsys):
    Path("text.txt").write_text(SCRIPT.with_name("input.txt").read_text()[:5000])
    model = run_tiny(out="a", val_fraction=0.5, eval_every=2, eval_batches=1)
    tokens = tokenizer.encode(Path("text.txt").read_text())
    val_tokens = torch.tensor(tokens[len(tokens) // 2 :])
    count = (len(val_tokens) - 1) // 8
    assert count > 64  # which make 512 tokens
    rows = torch.stack([val_tokens[i * count // 64 * 8 :][:9] for i in range(64)])
    expected = model(rows[:, :-1], rows[:, 1:])[1].item()
    assert read_log_column("a", "val_loss")[-1] == pytest.approx(expected, abs=1e-5)
    printed = [line for line in capsys.readouterr().out.splitlines() if ", val loss" in line]
    assert [line.split(",")[0] for line in printed] == ["step 0", "step 2", "step 4", "step 5"]


def test_make_eval_batches_rejects_short_validation_split(run_expecting_error, forbid_forward):
    assert contains_words(run_expecting_error(val_fraction=0.01), "val_fraction")


def test_validation_and_sampling_do_not_affect_training():
    run_tiny(out="a", val_fraction=0.2, shuffle=True, eval_every=0)
    run_tiny(out="b", val_fraction=0.2, shuffle=True, eval_every=1, steps=3, sample_tokens=5)
    train_gpt.run(resume="b", steps=6)
    assert_same_run("a", "b")


@pytest.mark.parametrize(
    "settings, lr_factors",
    [
        ({}, [1, 1, 1, 1, 1, 1]),
        (dict(warmup_steps=2, decay="linear"), [0.5, 1, 1, 0.75, 0.5, 0.25]),
        (dict(warmup_steps=0.5, decay="cosine"), [1 / 3, 2 / 3, 1, 1, 0.75, 0.25]),
    ],
)
def test_lr_factor_applies_warmup_and_decay(settings, lr_factors):
    run_tiny(out="a", **settings)
    assert read_log_column("a", "lr") == pytest.approx([0.01 * factor for factor in lr_factors])


def test_optimizer_settings_match_reference_loop():
    recipe = dict(grad_clip=0.3, weight_decay=0.2, beta1=0.7, beta2=0.9, embedding_lr_scale=3)
    run_tiny(out="a", decay="linear", **recipe)
    torch.manual_seed(42)
    model = train_gpt.GPT(train_gpt.GPTConfig(**TINY_ARCHITECTURE))
    loader = train_gpt.DataLoaderLite(4, 8, train_gpt.load_tokens(Settings(input="text.txt")))
    groups = [
        dict(params=[p], lr=0.03 if name == "wte.weight" else 0.01)
        for name, p in model.named_parameters()
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.7, 0.9), weight_decay=0.2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=6)
    for logged in read_log_column("a"):
        loss = model(*loader.next_batch())[1]
        assert logged == pytest.approx(loss.item(), abs=1e-4)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("shuffle", [False, True])
def test_gradient_accumulation_matches_large_batch(shuffle, add_pre_forward_hook):
    common = dict(steps=10, shuffle=shuffle, grad_clip=0.5, val_fraction=0.2)
    run_tiny(out="a", B=8, **common)
    seen = set()
    add_pre_forward_hook(lambda _, x: seen.add(len(x)))
    run_tiny(out="b", B=2, grad_accum=4, **common)
    assert max(seen) == 2
    for name in ("loss", "val_loss"):
        assert read_log_column("b", name) == pytest.approx(read_log_column("a", name), abs=1e-4)


def test_bf16_keeps_weights_and_optimizer_state_in_fp32():
    run_tiny(out="a")
    run_tiny(out="b", precision="bf16")
    assert (
        read_log_column("a")
        != read_log_column("b")
        == pytest.approx(read_log_column("a"), abs=0.02)
    )
    saved = read_checkpoint("b")
    tensors = [*saved["model"].values(), *saved["optimizer"]["state"]["wte.weight"].values()]
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


def test_best_checkpoint_survives_resume(capsys):
    settings = dict(val_fraction=0.5, eval_every=1, lr=0.03)
    run_tiny(out="a", steps=30, **settings)
    train_gpt.run(resume="a", steps=33, sample_tokens=2)
    losses = read_log_column("a", "val_loss")
    step = losses.index(min(losses))
    assert 0 < step < 29  # later steps overfit
    summary = f"best val loss: {min(losses):.6f} (step {step}), saved in a/best.pt"
    assert capsys.readouterr().out.splitlines()[-1] == summary
    best = train_gpt.run(init_from="a/best.pt", steps=0, sample_tokens=0, device="cpu")
    expected = run_tiny(steps=step + 1, save=False, **settings)
    torch.testing.assert_close(best.state_dict(), expected.state_dict(), rtol=0, atol=0)
    with pytest.raises(train_gpt.UserError, match="best.pt"):
        train_gpt.run(resume="a/best.pt")
    with pytest.raises(train_gpt.UserError, match="eval_batches"):
        train_gpt.run(resume="a", eval_batches=1)


def test_summary_names_best_checkpoint_only_if_it_is_saved(capsys):
    run_tiny(save=False)
    assert "\nbest" not in capsys.readouterr().out
    run_tiny(save=False, val_fraction=0.2)
    assert re.search(r"\nbest val loss: [\d.]+ \(step 5\)\n$", capsys.readouterr().out)


def test_train_prints_parameter_count_and_eta(monkeypatch, add_pre_forward_hook, capsys):
    run_tiny(out="a", steps=2)
    clock = SimpleNamespace(seconds=0)
    monkeypatch.setattr(time, "monotonic", lambda: clock.seconds)
    add_pre_forward_hook(
        lambda model, _: setattr(clock, "seconds", clock.seconds + 40 * model.training)
    )
    capsys.readouterr()
    train_gpt.run(resume="a", steps=5, log_every=1)

    output = capsys.readouterr().out
    assert re.findall("eta: (.*)", output) == ["0:01:20", "0:00:40", "0:00:00"]
    parameter_count = (50257 + 32 + 2) * 16 + 2 * (12 * 16 + 13) * 16
    assert f"\n{parameter_count:,} parameters\n" in output


def test_embedding_lr_scale_applies_to_untied_head():
    script = import_patched_script(UNTIED_HEAD)
    settings = TINY | dict(steps=1, save=False, weight_decay=0)
    initial = script.run(**settings | dict(lr=0)).state_dict()
    for name, weight in script.run(**settings, embedding_lr_scale=7).named_parameters():
        expected_lr = 0.07 if name in ("wte.weight", "lm_head.weight") else 0.01
        largest_update = (weight - initial[name]).abs().max().item()  # lr, in AdamW's first step
        assert largest_update == pytest.approx(expected_lr, rel=0.01)


def test_settings_json_matches_checkpoint():
    run_tiny(out="a", prompt="Grüße\udcff")
    train_gpt.run(resume="a", steps=7)
    text = Path("a/settings.json").read_text("utf-8")
    assert '  "steps": 7,\n' in text
    assert json.loads(text) == read_checkpoint("a")["settings"]


def test_run_writes_log_and_plot():
    run_tiny(out="a", plot=True, val_fraction=0.2)
    lines = Path("a/log.csv").read_text().splitlines()
    assert lines[0] == "step,loss,val_loss,lr,step_ms,tokens_per_sec" and len(lines) == 7
    assert Path("a/loss.png").read_bytes().startswith(b"\x89PNG")
