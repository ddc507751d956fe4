"""Evaluation on the validation split, and its label."""

import re
from pathlib import Path

import pytest
import torch
from support.edits import import_patched_script, replace_loss
from support.helpers import (
    TINY,
    contains_words,
    parse_eval_loss,
    read_checkpoint,
    read_log_column,
    run_tiny,
)

import train_gpt

CPU = dict(device="cpu", precision="fp32", sample_tokens=0)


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
    total = sum(model(w[:, :-1], w[:, 1:])[1].item() * (w.size(1) - 1) for w in windows)
    for batch in (dict(B=1, eval_batches=1), dict(B=5, grad_accum=2), dict(B=64)):
        output = run_evaluation("a", input="other.txt", val_fraction=1, T=T, **batch)
        assert parse_eval_loss(output) == pytest.approx((total / 252, 252), abs=1e-5)
    assert not Path("runs").exists()


def test_validation_reuses_the_same_windows(add_pre_forward_hook, capsys):
    seen = []
    add_pre_forward_hook(lambda model, x: model.training or seen.extend(x.tolist()))
    run_tiny(out="a", input="", val_fraction=0.5, eval_batches=1, eval_every=1, steps=2)
    train_gpt.run(resume="a", steps=4, B=2, grad_accum=2)
    lines = [line for line in capsys.readouterr().out.splitlines() if ", val loss" in line]
    assert len(lines) == 4 and all(contains_words(line, 512) for line in lines)
    val_tokens = [row for row in seen if row != list(range(8))]  # the rest are the fingerprint's
    assert val_tokens == val_tokens[:64] * 4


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


def test_best_checkpoint_keeps_initial_weights_if_loss_rises():
    run_tiny(out="a", val_fraction=0.2, steps=20)
    run_tiny(init_from="a", out="b", val_fraction=0.2, lr=3.0, T=16, steps=3)
    train_gpt.run(resume="b", steps=4)
    best = train_gpt.run(init_from="b/best.pt", steps=0, **CPU)
    torch.testing.assert_close(best.state_dict(), read_checkpoint("a")["model"], rtol=0, atol=0)
    assert best.trained_length == 8
