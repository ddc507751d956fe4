"""The precedence of flags, edits, runs and the preset, over jobs in sequence."""

import random
from dataclasses import asdict
from pathlib import Path

import pytest
from support.edits import add_top_level_code, import_patched_script, patch_setting
from support.helpers import (
    TINY,
    assert_same_run,
    contains_words,
    read_checkpoint,
    read_log_column,
    run_tiny,
)

import train_gpt

DEFAULT_SETTINGS = asdict(train_gpt.Settings())
PRESET = dict(n_layer=1, n_embd=12, B=2, T=6, steps=2, lr=0.03, shuffle=True, temperature=0.5)
ADD_PRESET = add_top_level_code(f"PRESETS['tiny'] = {PRESET}")
VALUES = dict(
    n_layer=[1, 2],
    n_embd=[12, 24],
    dropout=[0.0, 0.1],
    input=["text.txt", "other.txt"],
    B=[2, 4],
    T=[4, 6],
    shuffle=[False, True],
    lr=[1e-3, 0.01, 0.02],
    decay=["none", "linear"],
    weight_decay=[0.01, 0.2],
    temperature=[1.0, 0.7],
    preset=["", "tiny"],
)
NOT_INHERITED = ["steps", "temperature", "preset"]
MUTABLE_ON_RESUME = ["lr", "decay", "temperature", "steps", "dropout", "weight_decay"]
TINY_SETTINGS = dict(n_embd=12, n_layer=2, T=4, input="text.txt", steps=1)


def resolve_expected_settings(job, file_values, flags, run):
    """Return each setting's value and its source."""
    preset = PRESET if flags.get("preset", file_values["preset"]) else {}
    result = {}
    for name in [*VALUES, "steps"]:
        is_old_edit = job == "resume" and run["file"][name] == file_values[name]
        if name in flags:
            result[name] = flags[name], "flag"
        elif file_values[name] != DEFAULT_SETTINGS[name] and not is_old_edit:
            result[name] = file_values[name], "file"
        elif job == "resume" or (job == "init_from" and name not in NOT_INHERITED):
            result[name] = run["values"][name], run["directory"]
        elif name in preset:
            result[name] = preset[name], "preset"
        else:
            result[name] = file_values[name], "file"
    return result


def find_incompatible_settings(job, values, run):
    """Return the settings for which the job must be rejected."""
    if job == "new":
        return []
    changed = [name for name in values if values[name] != run["values"][name]]
    if job == "init_from":
        incompatible_settings = [name for name in changed if name in ("n_layer", "n_embd")]
    else:
        incompatible_settings = [
            name for name in changed if name not in [*MUTABLE_ON_RESUME, "preset"]
        ]
    return incompatible_settings + ["preset"] * bool(values["preset"] and "preset" in changed)


def choose_overrides(rng, max_count):
    return {
        name: rng.choice(VALUES[name]) for name in rng.sample([*VALUES], rng.randint(0, max_count))
    }


@pytest.mark.parametrize("seed", range(10))
def test_resolve_settings_follows_precedence_across_jobs(seed, capsys):
    Path("other.txt").write_text(Path("text.txt").read_text().upper())
    rng, runs, file_values = random.Random(seed), [], dict(DEFAULT_SETTINGS)
    for job_index in range(8):
        job = rng.choice(["new", "resume", "resume", "init_from"]) if runs else "new"
        run = None if job == "new" else rng.choice(runs)
        file_values = rng.choice([file_values, file_values, DEFAULT_SETTINGS]) | choose_overrides(
            rng, 2
        )
        flags = choose_overrides(rng, 2)
        if job == "resume":
            rng.choice([file_values, flags])["steps"] = run["values"]["steps"] + 1
            if run["file"]["steps"] == file_values["steps"]:
                flags["steps"] = run["values"]["steps"] + 1
        for name, (value, _) in resolve_expected_settings(job, file_values, flags, run).items():
            if name in TINY_SETTINGS and value == DEFAULT_SETTINGS[name]:
                rng.choice([file_values, flags])[name] = TINY_SETTINGS[name]

        expected = resolve_expected_settings(job, file_values, flags, run)
        values = {name: value for name, (value, _) in expected.items()}
        directory = run["directory"] if job == "resume" else f"run{job_index}"
        fixed_flags = dict(device="cpu", sample_tokens=0, out=directory)
        fixed_flags |= {job: run["directory"]} if run else {}
        script = import_patched_script(ADD_PRESET, **{name: file_values[name] for name in values})
        capsys.readouterr()

        if incompatible_settings := find_incompatible_settings(job, values, run):
            with pytest.raises(script.UserError) as exception_info:
                script.run(**flags | fixed_flags)
            assert any(
                contains_words(str(exception_info.value), name) for name in incompatible_settings
            ), exception_info.value
            continue

        script.run(**flags | fixed_flags)
        settings = read_checkpoint(directory)["settings"]
        assert {name: settings[name] for name in values} == values | dict(
            input=str(Path(values["input"]).resolve())
        )
        last_lr_factor = 1 if values["decay"] == "none" else 1 / values["steps"]
        assert read_log_column(directory, "lr")[-1] == pytest.approx(values["lr"] * last_lr_factor)

        source_lines = [
            line for line in capsys.readouterr().out.splitlines() if line.startswith("from ")
        ]
        for name, (value, source) in expected.items():
            lines = [line for line in source_lines if f" {name}=" in line]
            if source in ("flag", "file"):
                assert not lines
            elif value != file_values[name]:
                assert len(lines) == 1 and contains_words(
                    lines[0], source, f"{name}={settings[name]!r}"
                )

        runs = [other for other in runs if other["directory"] != directory]
        runs.append(dict(directory=directory, values=values, file=dict(file_values)))


def test_earlier_edit_applies_to_init_from_but_not_resume(run_expecting_error):
    script = import_patched_script(n_layer=6, lr=0.5)
    script.run(**TINY | dict(out="a"))
    script.run(resume="a", steps=7)
    assert read_log_column("a", "lr") == [0.01] * 7
    for steps in (0, 1):
        assert contains_words(
            run_expecting_error({}, script, init_from="a", steps=steps), "n_layer", 2
        )


def test_run_keeps_settings_after_edits_are_reverted():
    import_patched_script(**TINY).run(out="a")
    train_gpt.run(resume="a", steps=7)
    train_gpt.run(init_from="a", out="b", steps=1)
    assert read_log_column("a", "lr") == [0.01] * 7 and read_log_column("b", "lr") == [0.01]
    assert read_checkpoint("b")["text"] == read_checkpoint("a")["text"]


def test_edited_lr_overrides_inherited_lr():
    script = import_patched_script(patch_setting("lr", 3e-4))
    script.run(**TINY | dict(out="a"))
    script.run(init_from="a", out="b", steps=1)
    assert read_log_column("b", "lr") == [3e-4]


def test_resume_works_from_file_edits():
    run_tiny(out="a", steps=3)
    import_patched_script(patch_setting("steps", 5), resume="a").main([])
    assert read_checkpoint("a")["step"] == 5


@pytest.mark.parametrize("init_from", ["a", ""])
def test_resume_works_for_init_from_set_in_file(init_from):
    def import_with_settings(**settings):
        return import_patched_script(
            *[patch_setting(name, value) for name, value in settings.items()]
        )

    run_tiny(out="a")
    import_with_settings(init_from="a").run(out="b", steps=2)
    import_with_settings(init_from=init_from, resume="b").run(steps=4)
    train_gpt.run(init_from="a", out="c", steps=4)
    assert_same_run("b", "c")


def test_resume_prefers_flag_then_edit_then_checkpoint():
    run_tiny(out="a", steps=2)
    script = import_patched_script(patch_setting("lr", 0.005))
    script.run(resume="a", steps=3)
    script.run(resume="a", steps=4, lr=0.002)
    script.run(resume="a", steps=5)  # the edit is now older than the saved run
    assert read_log_column("a", "lr") == [0.01, 0.01, 0.005, 0.002, 0.002]
