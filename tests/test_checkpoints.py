"""Saving, stopping and resuming."""

import copy
import gc
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from support.helpers import (
    PYTHON,
    SCRIPT,
    TINY,
    assert_same_run,
    contains_words,
    list_filenames,
    make_command_with_prelude,
    read_checkpoint,
    read_log_column,
    run_cli,
    run_tiny,
    start_cli,
)

import train_gpt

LONG_RUN = TINY | dict(out="a", steps=10**6, log_every=1)
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def test_run_rejects_dangling_runs_symlink(run_expecting_error):
    Path("runs").symlink_to("unmounted/runs")
    assert contains_words(run_expecting_error(), "runs")


def test_run_creates_a_new_directory_each_time(run_expecting_error, capsys):
    run_tiny(save=False)
    assert os.listdir() == ["text.txt"]
    run_tiny()
    run_tiny(steps=2)
    assert [read_checkpoint(f"runs/{n}")["step"] for n in (1, 2)] == [6, 2]
    assert "runs/2/checkpoint.pt" in capsys.readouterr().out
    assert contains_words(run_expecting_error(out="runs/1"), "runs/1", "checkpoint.pt")


@needs_posix
@pytest.mark.parametrize(
    "name, shuffle", [("SIGINT", False), ("SIGTERM", True), ("SIGHUP", False), ("SIGKILL", True)]
)
def test_resume_after_signal_equals_uninterrupted_run(name, shuffle):
    number = getattr(signal, name)
    settings = dict(shuffle=shuffle, warmup_steps=20, save_every=7)
    default_sighup = dict(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL))
    with start_cli(LONG_RUN | settings, ready_prefix="step 10,", **default_sighup) as process:
        process.send_signal(number)
        output = process.stdout.read()
        code = process.wait()
    result = read_checkpoint("a")["step"]
    if number != signal.SIGKILL:
        assert (
            code == 128 + number
            and "Traceback" not in output
            and result == len(read_log_column("a"))
        )
    train_gpt.run(resume="a", steps=result + 15)
    run_tiny(out="b", steps=result + 15, **settings)
    assert_same_run("a", "b")


@needs_posix
def test_run_ignores_sighup_under_nohup():
    with start_cli(TINY | dict(out="a", steps=40), "step 0,", ["nohup", *PYTHON]) as process:
        process.send_signal(signal.SIGHUP)
        assert process.wait(120) == 0
    assert read_checkpoint("a")["step"] == 40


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
    assert list_filenames(".") == list_filenames("../b")


def test_run_restores_signal_handlers_after_error(add_pre_forward_hook):
    before = signal.getsignal(signal.SIGINT)
    add_pre_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as exception_info:
        run_tiny()
    assert exception_info.tb and signal.getsignal(signal.SIGINT) is before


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


def test_resume_accepts_new_lr_and_schedule():
    run_tiny(out="a", steps=2)
    train_gpt.run(resume="a", steps=4, lr=0.004, decay="linear")
    train_gpt.run(resume="a", steps=5)
    assert read_log_column("a", "lr") == pytest.approx([0.01, 0.01, 0.002, 0.001, 0.0008])


def test_validate_setting_converts_numpy_scalars_and_paths():
    run_tiny(out=Path("a"), lr=np.float64(0.01), steps=np.int64(3), shuffle=np.False_)
    train_gpt.run(resume=np.str_("a"), steps=6)
    run_tiny(out="b")
    assert_same_run("a", "b")


def count_tensor_megabytes():
    gc.collect()
    storages = [t.untyped_storage() for t in gc.get_objects() if type(t) is torch.Tensor]
    return sum({settings.data_ptr(): settings.nbytes() for settings in storages}.values()) / 1e6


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
    _, fresh, resumed, _, tuned = live_mb
    assert fresh > 6 and max(resumed, tuned) < fresh + 1


@needs_posix
def test_save_checkpoint_is_atomic_under_sigkill():
    run_tiny(out="a", steps=2)
    before = Path("a/checkpoint.pt").read_bytes()
    kill = "t.torch.save = lambda _, file: (file.write(bytes(10**5)), t.os.kill(t.os.getpid(), 9))"
    result = run_cli(dict(resume="a", steps=4), make_command_with_prelude(kill), check=False)
    assert result.returncode == -signal.SIGKILL
    assert Path("a/checkpoint.pt").read_bytes() == before
    train_gpt.run(resume="a", steps=4)
    assert not list(Path("a").glob("*.partial"))
    assert read_log_column("a", "step") == [0, 1, 2, 3]


def test_save_checkpoint_rejects_non_finite_weights(run_expecting_error):
    run_tiny(out="a", steps=2)
    assert contains_words(run_expecting_error({}, resume="a", steps=3, lr=1e300), "lr")
    assert read_checkpoint("a")["step"] == 2


def test_reserve_run_directory_overwrites_only_run_metadata(run_expecting_error):
    run_tiny(out="a")
    os.remove("a/checkpoint.pt")
    run_tiny(out="a", steps=2)
    assert read_log_column("a", "step") == [0, 1]
    os.mkdir("b")
    Path("b/log.csv").write_text("date,weight\n")
    assert contains_words(run_expecting_error(out="b"), "b", "log.csv")
    assert list_filenames("b") == ["log.csv"] and Path("b/log.csv").read_text() == "date,weight\n"


def test_resume_rejects_active_run(run_expecting_error):
    with start_cli(LONG_RUN | dict(out="live", save_every=2), ready_prefix="saved"):
        assert contains_words(run_expecting_error({}, resume="live"), "live")


def test_lock_directory_tolerates_missing_lock_support(file_system_without_locks):
    run_tiny()
    run_tiny(out="a")
    train_gpt.run(resume="a", steps=7)
    assert read_checkpoint("a")["step"] == 7


def test_resume_locks_before_loading_checkpoint(monkeypatch, run_expecting_error):
    run_tiny(out="a")
    load, concurrent_errors = torch.load, []

    def load_during_concurrent_resume(*args, **options):
        monkeypatch.setattr(torch, "load", load)
        concurrent_errors.append(run_expecting_error({}, resume="a", steps=9))
        return load(*args, **options)

    monkeypatch.setattr(torch, "load", load_during_concurrent_resume)
    train_gpt.run(resume="a", steps=7)
    assert len(concurrent_errors) == 1 and read_checkpoint("a")["step"] == 7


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


def test_run_does_not_modify_loaded_checkpoint(monkeypatch):
    run_tiny(out="a", steps=2, val_fraction=0.2)
    checkpoint = train_gpt.load_checkpoint(Path("a/checkpoint.pt"))
    expected = copy.deepcopy(checkpoint)
    monkeypatch.setattr(train_gpt, "load_source_checkpoint", lambda *_: checkpoint)
    train_gpt.run(resume="a", steps=4)
    for name in ("model", "optimizer", "held_out", "step"):
        torch.testing.assert_close(getattr(checkpoint, name), getattr(expected, name))
    assert checkpoint.settings == expected.settings


class RunsCode:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_load_checkpoint_rejects_corrupt_or_foreign_file(run_expecting_error):
    run_tiny(out="a")
    path, saved = Path("a/checkpoint.pt"), read_checkpoint("a")
    valid_bytes = path.read_bytes()
    flipped = bytearray(valid_bytes)
    flipped[len(valid_bytes) // 2] ^= 1
    for content in (b"", b"hello", valid_bytes[:-500], flipped):
        path.write_bytes(content)
        assert "a/checkpoint.pt" in run_expecting_error({}, resume="a")
    for foreign in (torch.ones(3), saved["model"], {"format": 1}, saved | {"step": RunsCode()}):
        torch.save(foreign, path)
        assert "a/checkpoint.pt" in run_expecting_error({}, init_from="a")
    assert not Path("ran").exists()
    torch.save(saved | {"format": 99}, path)
    assert (
        contains_words(run_expecting_error({}, resume="a"), "a/checkpoint.pt")
        and read_checkpoint("a")["format"] == 99
    )
