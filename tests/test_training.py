"""The optimizer's settings, the schedule and gradient accumulation."""

import pytest
import torch
from support.edits import UNTIED_HEAD, import_patched_script
from support.helpers import TINY, TINY_ARCHITECTURE, read_log_column, run_reference_loop, run_tiny

import train_gpt
from train_gpt import Settings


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
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=6)
    expected, _ = run_reference_loop(model, loader, optimizer, 6, scheduler, grad_clip=0.3)
    assert read_log_column("a") == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("shuffle", [False, True])
def test_gradient_accumulation_matches_large_batch(shuffle, add_pre_forward_hook):
    settings = dict(steps=10, shuffle=shuffle, grad_clip=0.5, val_fraction=0.2)
    run_tiny(out="a", B=8, **settings)
    batch_sizes = set()
    add_pre_forward_hook(lambda _, x: batch_sizes.add(len(x)))
    run_tiny(out="b", B=2, grad_accum=4, **settings)
    assert max(batch_sizes) == 2
    for name in ("loss", "val_loss"):
        assert read_log_column("b", name) == pytest.approx(read_log_column("a", name), abs=1e-4)


def test_embedding_lr_scale_applies_to_untied_head():
    script = import_patched_script(UNTIED_HEAD)
    settings = TINY | dict(steps=1, save=False, weight_decay=0)
    initial = script.run(**settings | dict(lr=0)).state_dict()
    for name, weight in script.run(**settings, embedding_lr_scale=7).named_parameters():
        expected_lr = 0.07 if name in ("wte.weight", "lm_head.weight") else 0.01
        largest_update = (weight - initial[name]).abs().max().item()  # lr, in AdamW's first step
        assert largest_update == pytest.approx(expected_lr, rel=0.01)
