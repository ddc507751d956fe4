"""Stopping a run with a signal."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from support.helpers import TINY, assert_same_run, read_checkpoint, read_log_column, run_tiny
from support.processes import PYTHON, run_forked, start_cli

import train_gpt

LONG_RUN = TINY | dict(out="a", steps=10**6, log_every=1)


needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def assert_resumes_exactly(settings):
    step_count = read_checkpoint("a")["step"] + 8
    train_gpt.run(resume="a", steps=step_count)
    run_tiny(out="b", steps=step_count, **settings)
    assert_same_run("a", "b")


@needs_posix
def test_resume_after_ctrl_c_equals_uninterrupted_run():
    with start_cli(LONG_RUN, ready_prefix="step 3,") as process:
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stdout.read() and process.wait() == 130
    assert read_checkpoint("a")["step"] == len(read_log_column("a"))
    assert_resumes_exactly({})


@needs_posix
@pytest.mark.parametrize("name, shuffle", [("SIGTERM", True), ("SIGHUP", False), ("SIGKILL", True)])
def test_resume_after_signal_equals_uninterrupted_run(name, shuffle):
    code = f"""
import signal
signal.signal(signal.SIGHUP, signal.SIG_DFL)
def send_signal_in_step(*args, lr_factor=t.lr_factor):
    if args[0] == 10:  # which the scheduler asks for in step 9
        os.kill(os.getpid(), signal.{name})
    return lr_factor(*args)
t.lr_factor = send_signal_in_step
t.main()
"""
    settings = dict(shuffle=shuffle, warmup_steps=20, save_every=7)
    result = run_forked(LONG_RUN | settings, code, check=False)
    expected = (-signal.SIGKILL, 7) if name == "SIGKILL" else (128 + signal.Signals[name], 10)
    assert (result.returncode, read_checkpoint("a")["step"]) == expected and not result.stderr
    assert_resumes_exactly(settings)


@needs_posix
def test_run_under_nohup_survives_hangup_and_closed_stdout():
    options = dict(
        env=os.environ | dict(PYTHONUNBUFFERED=""), stderr=subprocess.PIPE, stdin=subprocess.DEVNULL
    )
    settings = TINY | dict(out="a", steps=40, log_every=1)
    with start_cli(settings, "step 0,", ["nohup", *PYTHON], **options) as process:
        process.stdout.close()
        process.send_signal(signal.SIGHUP)
        assert process.stderr.read() == "" and process.wait(120) == 0
    assert read_checkpoint("a")["step"] == 40


def test_run_restores_signal_handlers_after_error(add_pre_forward_hook):
    before = signal.getsignal(signal.SIGINT)
    add_pre_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError) as exception_info:
        run_tiny()
    assert exception_info.tb and signal.getsignal(signal.SIGINT) is before


@needs_posix
def test_save_checkpoint_is_atomic_under_sigkill():
    run_tiny(out="a", steps=2)
    before = Path("a/checkpoint.pt").read_bytes()
    kill = "t.torch.save = lambda _, file: (file.write(bytes(10**5)), os.kill(os.getpid(), 9))"
    result = run_forked(dict(resume="a", steps=4), f"{kill}; t.main()", check=False)
    assert result.returncode == -signal.SIGKILL
    assert Path("a/checkpoint.pt").read_bytes() == before
    train_gpt.run(resume="a", steps=4)
    assert not list(Path("a").glob("*.partial"))
    assert read_log_column("a", "step") == [0, 1, 2, 3]
