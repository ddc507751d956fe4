"""Resuming a run, and the changes that it accepts."""

from pathlib import Path

import pytest
from support.helpers import (
    SCRIPT,
    assert_same_run,
    contains_words,
    list_filenames,
    read_checkpoint,
    read_log_column,
    run_tiny,
)

import train_gpt


def test_resume_finishes_run_from_any_directory(monkeypatch, add_pre_forward_hook):
    settings = dict(steps=12, decay="cosine", stride=3, shuffle=True, grad_accum=2, save_every=4)
    run_tiny(out="b", **settings)
    passes = iter(range(14))
    add_pre_forward_hook(lambda model, _: model.training and range(14)[next(passes, 14)])
    with pytest.raises(IndexError):
        run_tiny(out="a", **settings)
    add_pre_forward_hook(lambda *_: None)
    with open("a/log.csv", "a") as log:
        log.write("7,1")  # a truncated row
    monkeypatch.chdir("a")
    train_gpt.run(resume=".")
    assert_same_run(".", "../b")
    assert list_filenames(".") == sorted([*list_filenames("../b"), "log_step4.csv"])


def test_resume_accepts_new_lr_and_schedule():
    run_tiny(out="a", steps=2)
    train_gpt.run(resume="a", steps=4, lr=0.004, decay="linear")
    train_gpt.run(resume="a", steps=5)
    assert read_log_column("a", "lr") == pytest.approx([0.01, 0.01, 0.002, 0.001, 0.0008])


@pytest.mark.parametrize(
    "settings, expected_words",
    [
        (dict(n_layer=12), ["n_layer", 2]),
        (dict(shuffle=True), ["shuffle"]),
        (dict(B=2), ["B", "grad_accum"]),
        (dict(out="b"), ["out"]),
        (dict(init_from="a"), ["init_from"]),
        (dict(input=SCRIPT.with_name("input.txt")), ["input"]),
        (dict(resume="nowhere"), ["nowhere"]),
    ],
)
def test_resume_rejects_incompatible_setting(settings, expected_words, run_expecting_error):
    run_tiny(out="a")
    assert contains_words(
        run_expecting_error(dict(resume="a", steps=9), **settings), *expected_words
    )
    assert len(read_log_column("a")) == 6


def test_resume_accepts_moved_input_with_other_newlines():
    run_tiny(out="a")
    Path("moved.txt").write_text(Path("text.txt").read_text(), "utf-8-sig", newline="\r\n")
    train_gpt.run(resume="a", input="moved.txt", steps=7)
    assert read_checkpoint("a")["step"] == 7
