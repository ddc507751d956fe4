"""A failed write loses no saved data, and a partial export fails to load."""

import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from support.helpers import (
    assert_same_run,
    contains_words,
    list_filenames,
    load_exported_weights,
    read_checkpoint,
    read_log_column,
    run_tiny,
)
from support.processes import run_forked

import train_gpt


@pytest.fixture
def call_in_first_step(add_pre_forward_hook):
    def install_hook(action):
        pending_actions = [action]
        add_pre_forward_hook(
            lambda model, _: model.training and pending_actions and pending_actions.pop()()
        )

    return install_hook


def resume_with_file_size_limit(byte_count, steps, code="t.main()"):
    pytest.importorskip("resource")
    limit = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, {byte_count, byte_count})"
    silence = "sys.stdout = open(os.devnull, 'w')"  # the limit applies to captured output too
    result = run_forked(dict(resume="a", steps=steps), f"{limit}; {silence}; {code}", check=False)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert not list(Path("a").glob("*.partial"))
    return result.stderr


@pytest.mark.parametrize(
    "filename, byte_count",
    [("settings.json", 500), ("script.py", 5000), ("log.csv", 10**5), ("checkpoint.pt", 10**6)],
)
def test_failed_write_names_and_preserves_the_file(filename, byte_count):
    run_tiny(out="a", steps=2)
    with open("a/log.csv", "r+") as log:  # leading zeros make it larger than the script
        header, first_row, second_row = log
        log.seek(0)
        log.write(header + first_row + second_row.replace(",", "," + "0" * 10**5, 1))

    contents = Path("a", filename).read_bytes()
    assert f"a/{filename}" in resume_with_file_size_limit(byte_count, steps=4)
    assert Path("a", filename).read_bytes() == contents


@pytest.mark.parametrize("filename", ["script.py", "log.csv"])
def test_failed_write_after_backup_keeps_the_file(filename, run_expecting_error, monkeypatch):
    run_tiny(out="a", steps=2)
    path = Path("a", filename)
    contents = path.read_bytes() + b"# a note"
    path.write_bytes(contents)

    def fail_fsync(file):
        if filename in file.name:
            raise OSError("disk full")

    monkeypatch.setattr(os, "fsync", fail_fsync)
    assert contains_words(run_expecting_error({}, resume="a", steps=4), path, "disk full")
    assert path.read_bytes() == path.with_stem(f"{path.stem}_step2").read_bytes() == contents


def test_failed_log_append_names_the_file_and_resumes():
    run_tiny(out="a", steps=2)
    code = "t.SOURCE = ''; t.main()"  # script.py would reach the limit first
    assert "a/log.csv" in resume_with_file_size_limit(1500, steps=100, code=code)
    train_gpt.run(resume="a", steps=6)
    run_tiny(out="b")
    assert_same_run("a", "b")


def test_training_survives_locked_log_file(call_in_first_step, monkeypatch):
    """On Windows, a spreadsheet that has the file open blocks opening it to write, and renaming."""

    def deny_log_access(event, args):
        if is_open and event in ("open", "os.rename") and "log.csv" in str(args[:2]):
            raise PermissionError(13, "Permission denied")

    is_open = []
    sys.addaudithook(deny_log_access)
    call_in_first_step(lambda: is_open.append(True))
    try:
        run_tiny(out="a", save_every=2)
    finally:
        is_open.clear()
    assert len(read_log_column("a")) == read_checkpoint("a")["step"] == 6


@pytest.mark.parametrize("export", ["text.txt", "text.txt/hf", ".", "a", "full"])
def test_check_outputs_rejects_existing_export_path(export, run_expecting_error, capsys):
    Path("full/notes").mkdir(parents=True)
    assert os.path.realpath(export) in run_expecting_error(out="a", export=export)
    assert "step 0" not in capsys.readouterr().out and list_filenames("full") == ["notes"]


@pytest.mark.parametrize(
    "function",
    ["transformers.GPT2Tokenizer.save_pretrained", "transformers.modeling_utils.safe_save_file"],
)
def test_partial_export_fails_to_load_and_can_be_repeated(function, run_expecting_error):
    with patch(function, side_effect=OSError("disk full")):
        assert contains_words(run_expecting_error(out="a", export="b"), "export", "disk full")
    with pytest.raises((OSError, ValueError)):
        load_exported_weights("./b")

    if Path("b").exists():  # a resume must not take it for a finished export
        assert contains_words(run_expecting_error({}, resume="a"), "export", "empty")
        shutil.rmtree("b")
    train_gpt.run(resume="a")
    assert torch.equal(load_exported_weights("b"), read_checkpoint("a")["model"]["wte.weight"])


def test_open_run_directory_rejects_insufficient_disk_space(
    monkeypatch, run_expecting_error, capsys
):
    def set_free_bytes(size):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))

    run_tiny(out="a", steps=1)
    size = os.path.getsize("a/checkpoint.pt")
    capsys.readouterr()
    set_free_bytes(1.9 * size)  # a save needs space for two copies
    assert contains_words(run_expecting_error(), "MB")
    set_free_bytes(0.9 * size)
    assert contains_words(run_expecting_error({}, resume="a", steps=2), "MB")
    assert "step 0" not in capsys.readouterr().out

    run_tiny(save=False)
    set_free_bytes(1.1 * size)
    train_gpt.run(resume="a", steps=2)
    set_free_bytes(2.4 * size)
    run_tiny()


def test_export_is_written_once_after_interrupted_run(call_in_first_step, monkeypatch):
    call_in_first_step(lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(SystemExit, match="130"):
        run_tiny(out="a", export="b")
    assert not Path("b").exists()
    monkeypatch.chdir("a")
    model = train_gpt.run(resume=".")
    train_gpt.run(resume=".", steps=7)
    assert torch.equal(load_exported_weights("../b"), model.wte.weight)


def test_open_atomic_keeps_temporary_file_if_rename_fails(run_expecting_error, monkeypatch):
    """As on Windows, while a virus scanner has the old one open."""
    run_tiny(out="a", steps=2)
    rename = Path.replace

    def fail_rename(source, target):
        if Path(target).name == "checkpoint.pt":
            raise PermissionError(13, "Access is denied", str(source), None, str(target))
        return rename(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", fail_rename)
        message = run_expecting_error({}, resume="a", steps=4)
    (temporary_path,) = [path for path in Path("a").glob("checkpoint.pt?*") if str(path) in message]
    assert read_checkpoint("a")["step"] == 2
    temporary_path.replace("a/checkpoint.pt")
    assert read_checkpoint("a")["step"] == 4
    train_gpt.run(resume="a", steps=6)
    run_tiny(out="b")
    assert_same_run("a", "b")
