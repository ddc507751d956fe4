"""Saving and loading checkpoint.pt and best.pt."""

import copy
import gc
import re
from pathlib import Path

import pytest
import torch
from support.helpers import (
    CPU,
    RunsCode,
    contains_words,
    read_checkpoint,
    read_log_column,
    run_tiny,
)

import train_gpt


def count_tensor_megabytes():
    gc.collect()
    storages = [t.untyped_storage() for t in gc.get_objects() if type(t) is torch.Tensor]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()) / 1e6


@pytest.mark.filterwarnings("ignore")
def test_session_frees_checkpoint_tensors(add_pre_forward_hook):
    """A second copy of the weights alone would add 3.2 MB."""
    live_mb = []
    add_pre_forward_hook(
        lambda model, _: model.training and live_mb.append(count_tensor_megabytes())
    )
    run_tiny(out="a", steps=2)
    train_gpt.run(resume="a", steps=3)
    run_tiny(init_from="a", steps=2)
    _, new_run_mb, resume_mb, _, init_from_mb = live_mb
    assert new_run_mb > 6 and max(resume_mb, init_from_mb) < new_run_mb + 1


def test_save_checkpoint_rejects_non_finite_weights(run_expecting_error):
    run_tiny(out="a", steps=2)
    assert contains_words(run_expecting_error({}, resume="a", steps=3, lr=1e300), "lr")
    assert read_checkpoint("a")["step"] == 2


def test_run_does_not_modify_loaded_checkpoint(monkeypatch):
    run_tiny(out="a", steps=2, val_fraction=0.2)
    checkpoint = train_gpt.load_checkpoint(Path("a/checkpoint.pt"))
    expected = copy.deepcopy(checkpoint)
    monkeypatch.setattr(train_gpt, "load_source_checkpoint", lambda *_: checkpoint)
    train_gpt.run(resume="a", steps=4)
    for name in ("model", "optimizer", "held_out", "step"):
        torch.testing.assert_close(getattr(checkpoint, name), getattr(expected, name))
    assert checkpoint.settings == expected.settings


def test_load_checkpoint_rejects_corrupt_or_foreign_file(run_expecting_error):
    run_tiny(out="a")
    path, checkpoint = Path("a/checkpoint.pt"), read_checkpoint("a")
    valid_bytes = path.read_bytes()
    corrupt_bytes = bytearray(valid_bytes)
    corrupt_bytes[len(valid_bytes) // 2] ^= 1
    for content in (b"", b"hello", valid_bytes[:-500], corrupt_bytes):
        path.write_bytes(content)
        assert "a/checkpoint.pt" in run_expecting_error({}, resume="a")
    for foreign_object in (
        torch.ones(3),
        checkpoint["model"],
        {"format": 1},
        checkpoint | {"step": RunsCode()},
    ):
        torch.save(foreign_object, path)
        assert "a/checkpoint.pt" in run_expecting_error({}, init_from="a")
    assert not Path("ran").exists()
    torch.save(checkpoint | {"format": 99}, path)
    assert (
        contains_words(run_expecting_error({}, resume="a"), "a/checkpoint.pt")
        and read_checkpoint("a")["format"] == 99
    )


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


def test_best_checkpoint_keeps_initial_weights_if_loss_rises():
    run_tiny(out="a", val_fraction=0.2, steps=20)
    run_tiny(init_from="a", out="b", val_fraction=0.2, lr=3.0, T=16, steps=3)
    train_gpt.run(resume="b", steps=4)
    best = train_gpt.run(init_from="b/best.pt", steps=0, **CPU)
    torch.testing.assert_close(best.state_dict(), read_checkpoint("a")["model"], rtol=0, atol=0)
    assert best.trained_length == 8
