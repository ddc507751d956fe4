"""Seeding, and the caller's random state."""

import torch
from support.helpers import TINY, assert_same_run, read_log_column, run_tiny

import train_gpt


def test_run_restores_cpu_random_state(run_expecting_error):
    def sample_random_after(action):
        torch.manual_seed(1)
        action()
        return torch.rand(()).item()

    expected = sample_random_after(lambda: None)
    assert (
        sample_random_after(lambda: run_tiny(out="a", dropout=0.1, sample_tokens=2, export="b"))
        == expected
    )
    assert sample_random_after(lambda: train_gpt.run(resume="a", steps=7)) == expected
    assert (
        sample_random_after(lambda: train_gpt.run(init_from="b", steps=0, sample_tokens=2))
        == expected
    )
    assert sample_random_after(lambda: run_expecting_error(lr=1e30)) == expected


def test_run_is_deterministic_for_a_seed():
    for out, seed in (("a", 1), ("b", 1), ("c", 2)):
        run_tiny(out=out, seed=seed)
    assert_same_run("a", "b")
    assert read_log_column("a") != read_log_column("c")


def test_dropout_mask_differs_between_steps(add_pre_forward_hook):
    masks = []
    add_pre_forward_hook(lambda model, _: masks.append(tuple(model.drop(torch.ones(64)).tolist())))
    train_gpt.run(**TINY | dict(dropout=0.5, save=False))
    assert len({mask for mask in masks if 0 in mask}) == 6  # nothing is dropped in eval mode
