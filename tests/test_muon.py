"""The Muon optimizer."""

import copy

import pytest
import torch
from support.edits import import_patched_script
from support.helpers import TINY, assert_same_run, contains_words, make_tiny_model, run_tiny

import train_gpt
from train_gpt import Settings


def test_muon_updates_only_its_own_parameters():
    script = import_patched_script(
        ("    betas = (", "    parameters = model.h[-1].parameters()\n    betas = (")
    )
    settings = TINY | dict(optimizer="muon", steps=2, save=False)
    initial = script.run(**settings | dict(lr=0)).state_dict()
    for name, weight in script.run(**settings).named_parameters():
        assert torch.equal(weight, initial[name]) != name.startswith("h.1."), name


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_muon_matches_torch_implementation_in_each_group(precision):
    """torch.optim.Muon rounds each matrix multiplication to bf16, which sets the tolerance."""
    model = make_tiny_model()
    reference_model = copy.deepcopy(model)
    initial_model = copy.deepcopy(model)
    settings = Settings(optimizer="muon", lr=0.01, weight_decay=0.2, precision=precision)
    optimizer = train_gpt.make_optimizer(model, settings)
    optimizer.param_groups[0]["params"] = list(model.h[0].parameters())
    optimizer.add_param_group(
        dict(params=model.h[1].parameters(), lr=0.003, weight_decay=9, betas=(0.3, 0.9))
    )

    first, second = ([p for p in block.parameters() if p.dim() == 2] for block in reference_model.h)
    reference_optimizer = torch.optim.Muon(
        [
            dict(params=first, lr=0.1, weight_decay=0.02, momentum=settings.beta1),
            dict(params=second, lr=0.03, weight_decay=0.9, momentum=0.3),
        ]
    )
    for _ in range(4):
        for a, b in zip(model.h.parameters(), reference_model.h.parameters(), strict=True):
            if a.dim() == 2:
                a.grad = torch.randn_like(a)
                b.grad = a.grad.clone()
        optimizer.step()
        reference_optimizer.step()

    parameters = (m.parameters() for m in (model, reference_model, initial_model))
    for actual, expected, initial in zip(*parameters, strict=True):
        assert (actual - expected).norm() <= 0.03 * (expected - initial).norm()


def test_muon_updates_only_block_matrices():
    adamw, muon = (run_tiny(steps=1, save=False, optimizer=name) for name in ("adamw", "muon"))
    for (name, a), b in zip(adamw.named_parameters(), muon.parameters(), strict=True):
        assert torch.equal(a, b) != (name.startswith("h.") and a.dim() == 2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_resume_is_exact_with_muon_and_dropout(precision, run_expecting_error):
    settings = dict(optimizer="muon", dropout=0.2, precision=precision, val_fraction=0.2)
    run_tiny(out="a", **settings)
    run_tiny(out="b", steps=3, **settings)
    train_gpt.run(resume="b", steps=6)
    assert_same_run("a", "b")
    assert contains_words(
        run_expecting_error({}, resume="b", optimizer="adamw"), "optimizer", "muon"
    )
