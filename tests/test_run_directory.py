"""The contents of a run directory."""

import json
import os
from pathlib import Path

import pytest
import torch
from support.edits import import_patched_script, insert_before_update
from support.helpers import (
    SCRIPT,
    TINY,
    assert_same_run,
    contains_words,
    list_filenames,
    load_exported_weights,
    read_checkpoint,
    read_log_column,
    run_tiny,
)
from support.processes import run_forked_script

import train_gpt


def read_files(directory):
    return {name: Path(directory, name).read_bytes() for name in list_filenames(directory)}


def test_resume_of_finished_run_only_samples_exports_and_plots(capsys):
    model = run_tiny(out="a", val_fraction=0.2)
    before = read_files("a")
    capsys.readouterr()
    import_patched_script(lr=0.5).run(resume="a", sample_tokens=2, export="hf", plot=True)
    assert "sample:" in capsys.readouterr().out
    after = read_files("a")
    assert after.pop("loss.png").startswith(b"\x89PNG") and after == before
    assert torch.equal(load_exported_weights("hf"), model.wte.weight)


def test_resume_with_export_in_file_rejects_existing_export(run_expecting_error):
    script = import_patched_script(export="hf")
    script.run(**TINY | dict(out="a"))
    assert contains_words(
        run_expecting_error({}, script, resume="a", steps=7), "export", Path("hf").resolve()
    )
    assert len(read_log_column("a")) == 6
    Path("hf").rename("old")
    model = script.run(resume="a", steps=7)
    assert torch.equal(load_exported_weights("hf"), model.wte.weight)


@pytest.mark.parametrize("resume", ["r/", "./r"])
def test_resume_accepts_equivalent_out_paths(resume):
    run_tiny(out="r/", steps=1)
    for steps, out in enumerate(["r/", "r", "./r"], 2):
        train_gpt.run(resume=resume, out=out, steps=steps)
    assert read_log_column("r", "step") == [0, 1, 2, 3]


def test_script_copy_resumes_with_input_in_working_directory():
    Path("input.txt").write_bytes(SCRIPT.with_name("input.txt").read_bytes())
    run_tiny(input="", out="a", steps=3)
    run_forked_script("a/script.py", dict(resume="a", steps=6))
    run_tiny(input="", out="b")
    assert_same_run("a", "b")


def test_reserve_run_directory_protects_unrelated_script(run_expecting_error):
    Path("script.py").write_text("mine")
    assert (
        contains_words(run_expecting_error(out="."), "script.py")
        and Path("script.py").read_text() == "mine"
    )


def test_resume_keeps_each_earlier_script(capsys):
    scripts = [import_patched_script(insert_before_update(f"version = {n}")) for n in range(3)]
    scripts[0].run(**TINY | dict(out="a", steps=2))
    scripts[0].run(resume="a", steps=3)
    assert list_filenames("a") == ["checkpoint.pt", "log.csv", "script.py", "settings.json"]

    with pytest.raises(scripts[1].UserError):  # it saves nothing, so the step stays at 3
        scripts[1].run(resume="a", steps=4, lr=1e300)
    scripts[2].run(resume="a", steps=4)
    filenames = ["script_step3.py", "script_step3_.py", "script.py"]
    assert [Path("a", name).read_text() for name in filenames] == [s.SOURCE for s in scripts]
    output = capsys.readouterr().out
    assert output.count("a/script_step3.py") == output.count("a/script_step3_.py") == 1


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


def test_reserve_run_directory_overwrites_only_run_metadata(run_expecting_error):
    run_tiny(out="a")
    os.remove("a/checkpoint.pt")
    run_tiny(out="a", steps=2)
    assert read_log_column("a", "step") == [0, 1]
    os.mkdir("b")
    Path("b/log.csv").write_text("date,weight\n")
    assert contains_words(run_expecting_error(out="b"), "b", "log.csv")
    assert list_filenames("b") == ["log.csv"] and Path("b/log.csv").read_text() == "date,weight\n"


def test_settings_json_matches_checkpoint():
    run_tiny(out="a", prompt="Grüße\udcff")
    train_gpt.run(resume="a", steps=7)
    text = Path("a/settings.json").read_text("utf-8")
    assert '  "steps": 7,\n' in text
    assert json.loads(text) == read_checkpoint("a")["settings"]
