"""Jobs in sequence, with random edits and flags, against a reference for the precedence rules."""

import random
from dataclasses import asdict
from pathlib import Path

import pytest
from support.edits import add_top_level_code, import_patched_script
from support.helpers import contains_words, read_checkpoint, read_log_column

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


def resolve_expected_settings(job, file, flags, run):
    """Return each setting's value and its source."""
    preset = PRESET if flags.get("preset", file["preset"]) else {}
    result = {}
    for name in [*VALUES, "steps"]:
        old_edit = job == "resume" and run["file"][name] == file[name]
        if name in flags:
            result[name] = flags[name], "flag"
        elif file[name] != DEFAULT_SETTINGS[name] and not old_edit:
            result[name] = file[name], "file"
        elif job == "resume" or (job == "init_from" and name not in NOT_INHERITED):
            result[name] = run["values"][name], run["directory"]
        elif name in preset:
            result[name] = preset[name], "preset"
        else:
            result[name] = file[name], "file"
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
    rng, runs, file = random.Random(seed), [], dict(DEFAULT_SETTINGS)
    for job_index in range(8):
        job = rng.choice(["new", "resume", "resume", "init_from"]) if runs else "new"
        run = None if job == "new" else rng.choice(runs)
        file = rng.choice([file, file, DEFAULT_SETTINGS]) | choose_overrides(rng, 2)
        flags = choose_overrides(rng, 2)
        if job == "resume":
            rng.choice([file, flags])["steps"] = run["values"]["steps"] + 1
            if run["file"]["steps"] == file["steps"]:
                flags["steps"] = run["values"]["steps"] + 1
        for name, (value, _) in resolve_expected_settings(job, file, flags, run).items():
            if name in TINY_SETTINGS and value == DEFAULT_SETTINGS[name]:
                rng.choice([file, flags])[name] = TINY_SETTINGS[name]

        expected = resolve_expected_settings(job, file, flags, run)
        values = {name: value for name, (value, _) in expected.items()}
        directory = run["directory"] if job == "resume" else f"run{job_index}"
        fixed = dict(device="cpu", sample_tokens=0, out=directory)
        fixed |= {job: run["directory"]} if run else {}
        script = import_patched_script(ADD_PRESET, **{name: file[name] for name in values})
        capsys.readouterr()

        if incompatible_settings := find_incompatible_settings(job, values, run):
            with pytest.raises(script.UserError) as run_expecting_error:
                script.run(**flags | fixed)
            assert any(
                contains_words(str(run_expecting_error.value), name)
                for name in incompatible_settings
            ), run_expecting_error.value
            continue

        script.run(**flags | fixed)
        settings = read_checkpoint(directory)["settings"]
        assert {name: settings[name] for name in values} == values | dict(
            input=str(Path(values["input"]).resolve())
        )
        last_lr_factor = 1 if values["decay"] == "none" else 1 / values["steps"]
        assert read_log_column(directory, "lr")[-1] == pytest.approx(values["lr"] * last_lr_factor)

        listed = [line for line in capsys.readouterr().out.splitlines() if line.startswith("from ")]
        for name, (value, origin) in expected.items():
            lines = [line for line in listed if f" {name}=" in line]
            if origin in ("flag", "file"):
                assert not lines
            elif value != file[name]:
                assert len(lines) == 1 and contains_words(
                    lines[0], origin, f"{name}={settings[name]!r}"
                )

        runs = [other for other in runs if other["directory"] != directory]
        runs.append(dict(directory=directory, values=values, file=dict(file)))
