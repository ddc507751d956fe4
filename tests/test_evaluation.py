"""Evaluation on the validation split, and its label."""

import re
from pathlib import Path

import pytest
import torch
from support.edits import import_patched_script, replace_loss
from support.helpers import (
    CPU,
    SCRIPT,
    TINY,
    assert_same_run,
    contains_words,
    parse_eval_loss,
    read_log_column,
    run_tiny,
)

import train_gpt
from train_gpt import Settings


@pytest.fixture
def run_evaluation(capsys):
    def run(source, **settings):
        capsys.readouterr()
        train_gpt.run(init_from=source, steps=0, **CPU | settings)
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize("T", [7, 9, 32])  # 9 leaves no shorter window at the end
def test_evaluation_covers_every_token_at_any_batch_size(T, run_evaluation, tokenizer):
    model = run_tiny(out="a", T=32)
    text = Path("text.txt").read_text().upper()
    tokens = torch.tensor(tokenizer.encode(text)[:253])
    Path("other.txt").write_text(tokenizer.decode(tokens.tolist()))
    windows = [tokens[None, i : i + T + 1] for i in range(0, 252, T)]
    total_loss = sum(model(w[:, :-1], w[:, 1:])[1].item() * (w.size(1) - 1) for w in windows)
    for batch_settings in (dict(B=1, eval_batches=1), dict(B=5, grad_accum=2), dict(B=64)):
        output = run_evaluation("a", input="other.txt", val_fraction=1, T=T, **batch_settings)
        assert parse_eval_loss(output) == pytest.approx((total_loss / 252, 252), abs=1e-5)
    assert not Path("runs").exists()


def test_validation_reuses_the_same_windows(add_pre_forward_hook, capsys):
    eval_rows = []
    add_pre_forward_hook(lambda model, x: model.training or eval_rows.extend(x.tolist()))
    run_tiny(out="a", input="", val_fraction=0.5, eval_batches=1, eval_every=1, steps=2)
    train_gpt.run(resume="a", steps=4, B=2, grad_accum=2)
    lines = [line for line in capsys.readouterr().out.splitlines() if ", val loss" in line]
    assert len(lines) == 4 and all(contains_words(line, 512) for line in lines)
    val_rows = [row for row in eval_rows if row != list(range(8))]  # the rest are the fingerprint's
    assert val_rows == val_rows[:64] * 4


def test_val_loss_is_independent_of_batch_size():
    losses = []
    for B, grad_accum in ((2, 1), (16, 1), (3, 5)):
        settings = dict(input="", val_fraction=0.1, eval_batches=1, lr=0, steps=1, out=str(B))
        run_tiny(B=B, grad_accum=grad_accum, **settings)
        losses += read_log_column(str(B), "val_loss")
    assert losses == pytest.approx(losses[:1] * 3, abs=1e-5)


def test_evaluate_loss_excludes_penalty_in_forward(run_evaluation, capsys):
    script = import_patched_script(
        replace_loss("F.cross_entropy(logits, targets) + 5")
    )  # the same gradient
    run_tiny(out="plain", val_fraction=0.2)
    script.run(**TINY | dict(out="a", val_fraction=0.2))
    assert read_log_column("a") == pytest.approx([loss + 5 for loss in read_log_column("plain")])
    assert read_log_column("a", "val_loss") == read_log_column("plain", "val_loss")
    script.run(init_from="a", steps=0, val_fraction=0.2, **CPU)
    assert parse_eval_loss(capsys.readouterr().out) == parse_eval_loss(
        run_evaluation("plain", val_fraction=0.2)
    )


def test_metric_name_identifies_training_text(run_evaluation, capsys):
    def is_reported_as_held_out(output):
        assert ("training text" in output) != bool(re.search("val loss|held.out", output))
        return "training text" not in output

    Path("other.txt").write_text(Path("text.txt").read_text().upper())
    run_tiny(out="a", val_fraction=0.2)
    assert is_reported_as_held_out(
        run_evaluation("a", val_fraction=0.2)
    ) and is_reported_as_held_out(run_evaluation("a", val_fraction=0.1))
    assert not is_reported_as_held_out(run_evaluation("a", val_fraction=0.3))
    assert is_reported_as_held_out(run_evaluation("a", val_fraction=1, input="other.txt"))

    run_tiny(out="all")
    capsys.readouterr()
    run_tiny(init_from="all", out="same", val_fraction=0.2)
    train_gpt.run(resume="same", steps=7)
    assert not is_reported_as_held_out(capsys.readouterr().out)

    run_tiny(init_from="same", out="other", input="other.txt", val_fraction=0.2)
    for source in ("other", "other/best.pt"):  # two runs and another text later
        assert not is_reported_as_held_out(
            run_evaluation(source, val_fraction=0.2, input="text.txt")
        )
        assert is_reported_as_held_out(run_evaluation(source, val_fraction=0.2))


def test_init_from_validates_before_training(capsys):
    run_tiny(out="a", val_fraction=0.2)
    capsys.readouterr()
    run_tiny(init_from="a", out="b", val_fraction=0.2, steps=3)
    before_step_0 = capsys.readouterr().out.split("step 0")[0]
    assert f"{read_log_column('a', 'val_loss')[-1]:.6f}" in before_step_0
    assert (
        torch.load("b/best.pt")["val_loss"] == read_log_column("b", "val_loss")[-1]
    )  # it has improved


@pytest.mark.parametrize("window_settings", [{}, dict(stride=1), dict(stride=3, shuffle=True)])
def test_make_loader_excludes_validation_split(window_settings):
    settings = Settings(B=1, T=5, val_fraction=0.25, **window_settings)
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
    """Dropout makes the losses depend on the model's mode, and on the random state."""
    settings = dict(val_fraction=0.2, shuffle=True, dropout=0.3)
    run_tiny(out="a", eval_every=0, **settings)
    run_tiny(out="b", eval_every=1, steps=3, sample_tokens=5, **settings)
    train_gpt.run(resume="b", steps=6)
    assert_same_run("a", "b")
