"""The settings that init_from inherits."""

import os
from pathlib import Path

import pytest
import torch
from support.helpers import CPU, read_checkpoint, read_log_column, run_tiny

import train_gpt

DATA = dict(B=2, T=16, stride=3, shuffle=True, val_fraction=0.2)


@pytest.fixture
def model():
    return run_tiny(out="a", decay="linear", **DATA)


def test_init_from_inherits_data_settings(model, monkeypatch):
    monkeypatch.chdir("a")
    train_gpt.run(init_from=".", lr=3e-4, steps=2, out="../b", **CPU)
    before, after = read_checkpoint("."), read_checkpoint("../b")
    assert after["text"] == before["text"] and after["settings"].items() >= DATA.items()
    assert read_log_column("../b", "lr") == [3e-4, 1.5e-4]


def test_init_from_inherits_optimizer_and_schedule():
    recipe = dict(optimizer="muon", lr=0.02, embedding_lr_scale=3, warmup_steps=0.5, decay="linear")
    recipe |= dict(grad_clip=0.5, weight_decay=0.2, beta1=0.7, beta2=0.9)
    run_tiny(out="a", **recipe)
    Path("other.txt").write_text(Path("text.txt").read_text().upper())
    train_gpt.run(init_from="a", input="other.txt", steps=4, out="b", **CPU)
    assert read_checkpoint("b")["settings"].items() >= recipe.items()
    assert read_log_column("b", "lr") == [0.01, 0.02, 0.02, 0.01]


def test_init_from_without_steps_needs_no_input(model):
    os.remove("text.txt")
    assert torch.equal(train_gpt.run(init_from="a", steps=0, **CPU).wte.weight, model.wte.weight)
