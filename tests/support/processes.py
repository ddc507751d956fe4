"""Run the command in another process.

A launch takes seconds to import torch, so launch only to test signals, imports, the environment
or packaging. Otherwise fork a process that has already imported it.
"""

import importlib
import multiprocessing
import os
import runpy
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import train_gpt
from support.helpers import SCRIPT, format_flags

PYTHON = [sys.executable, str(SCRIPT)]
TIMEOUT_SECONDS = 600
FORK_SERVER = multiprocessing.get_context("forkserver" if os.name == "posix" else "spawn")
FORK_SERVER.set_forkserver_preload(["support.preload"])


def make_torchrun_command(ranks):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return [*launcher, "--local-addr=127.0.0.1", f"--nproc_per_node={ranks}", str(SCRIPT)]


def run_cli(settings, program=PYTHON, check=True, **options):
    result = subprocess.run(
        program + format_flags(settings),
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
        **options,
    )
    assert not check or result.returncode == 0, result.stderr
    return result


@contextmanager
def start_cli(settings, ready_prefix, program=PYTHON, **options):
    """Start the command, and yield the process once it prints a line with ready_prefix."""
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    with subprocess.Popen(program + format_flags(settings), **pipes | options) as process:
        try:
            assert any(line.startswith(ready_prefix) for line in process.stdout)
            yield process
        finally:
            process.terminate()


def execute_code(code, flags, environment, stdout_path, stderr_path):
    """The entry point of a forked process, whose working directory is already the test's."""
    for stream, path in ((sys.stdout, stdout_path), (sys.stderr, stderr_path)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream.fileno())
    os.environ.clear()
    os.environ.update(environment)
    if "RANK" in environment:  # the script reads it on import
        load_tokenizer = train_gpt.load_tokenizer
        importlib.reload(train_gpt).load_tokenizer = load_tokenizer
    sys.argv = [str(SCRIPT), *flags]
    exec(code, dict(t=train_gpt, os=os, runpy=runpy, sys=sys))


def run_forked(settings, code="t.main()", check=True, environments=({},)):
    """Run code in one process for each environment, with the script as t and settings as flags."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in ("stdout", "stderr")]
        for path in paths:
            path.touch()
        processes = [
            FORK_SERVER.Process(
                target=execute_code,
                args=(code, format_flags(settings), {**os.environ, **variables}, *paths),
            )
            for variables in environments
        ]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(TIMEOUT_SECONDS)
        finally:
            for process in processes:
                process.kill()
                process.join()
        exit_code = max((process.exitcode for process in processes), key=abs)
        result = subprocess.CompletedProcess(code, exit_code, *(path.read_text() for path in paths))
    assert not check or result.returncode == 0, result.stderr
    return result


def run_forked_script(path, settings):
    return run_forked(settings, f"runpy.run_path({str(path)!r}, run_name='__main__')")


def run_forked_ranks(settings, code="t.main()", check=True):
    """Run two ranks over loopback, with the environment variables that torchrun sets."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    job = dict(
        TORCHELASTIC_RUN_ID="test", MASTER_ADDR="127.0.0.1", MASTER_PORT=port, WORLD_SIZE="2"
    )
    return run_forked(
        settings, code, check, environments=[job | dict(RANK=r, LOCAL_RANK=r) for r in "01"]
    )
