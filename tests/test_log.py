"""log.csv: its columns, and its rows after a resume."""

import re
from pathlib import Path

import pytest
import torch
from support.edits import import_patched_script, insert_before_update, replace_call
from support.helpers import (
    TINY,
    assert_same_run,
    contains_words,
    list_filenames,
    read_log_column,
    run_tiny,
)

import train_gpt
from train_gpt import Settings, load_tokens

LOG_GRADIENT_NORM = [
    insert_before_update("norm = nn.utils.get_total_norm([p.grad for p in model.parameters()])"),
    replace_call(
        "session.finish_step",
        "session.finish_step(step, step_loss, step_ms, tokens_per_second, grad_norm=norm)",
    ),
]
ADD_COLUMN = ("LOG_COLUMNS = (", 'LOG_COLUMNS = ("grad_norm", ')
DIALECTS = {
    "quotes": lambda text: re.sub(r"[^,\n]+", r'"\g<0>"', text).encode(),
    "tabs": lambda text: text.replace(",", "\t").encode(),
    "semicolons": lambda text: text.replace(",", ";").replace(".", ",").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "cp1252": lambda text: text.replace("\n2,", " très bien\n2,").encode("cp1252"),
    "added column": lambda text: text.replace("\n", ",note\n").encode(),
    "summary row": lambda text: f"{text}mean,9.5\n".encode(),
    "title row": lambda text: f"My run\n{text}".encode(),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_resume_keeps_log_in_another_dialect(dialect, capsys):
    run_tiny(out="a", steps=3)
    contents = DIALECTS[dialect](Path("a/log.csv").read_text())
    Path("a/log.csv").write_bytes(contents)
    train_gpt.run(resume="a", steps=5)
    assert Path("a/log_step3.csv").read_bytes() == contents
    assert capsys.readouterr().out.count("a/log_step3.csv") == 1
    assert read_log_column("a", "step")[-2:] == [3, 4]


def test_resume_keeps_rows_with_decimal_steps():
    run_tiny(out="a", steps=3)
    contents = re.sub(r"(?m)^\d+", r"\g<0>.00", Path("a/log.csv").read_text())
    Path("a/log.csv").write_text(contents)
    train_gpt.run(resume="a", steps=6)
    run_tiny(out="b")
    assert_same_run("a", "b")


def test_added_column_is_logged_resumed_and_plotted():
    script = import_patched_script(*LOG_GRADIENT_NORM, ADD_COLUMN)
    script.run(**TINY | dict(out="a", steps=2))
    script.run(resume="a", steps=6, plot=True)
    filenames = ["checkpoint.pt", "log.csv", "loss.png", "script.py", "settings.json"]
    assert list_filenames("a") == filenames

    model = run_tiny(lr=0, steps=1, save=False)
    loader = train_gpt.DataLoaderLite(4, 8, load_tokens(Settings(input="text.txt")))
    model(*loader.next_batch())[1].backward()
    expected = torch.cat([p.grad.flatten() for p in model.parameters()]).norm().item()
    assert read_log_column("a", "grad_norm")[0] == pytest.approx(expected, rel=1e-4)

    run_tiny(out="b", steps=2)  # a run from before the edit
    script.run(resume="b", steps=6, plot=True)
    assert_same_run("a", "b")
    assert read_log_column("b", "grad_norm") == read_log_column("a", "grad_norm")[2:]
    train_gpt.run(resume="a", steps=7)  # after the edit is undone
    assert read_log_column("a", "step") == list(range(7))
    assert "grad_norm" in Path("a/log_step6.csv").read_text()


def test_finish_step_rejects_metric_without_column(run_expecting_error):
    message = run_expecting_error(script=import_patched_script(*LOG_GRADIENT_NORM))
    assert contains_words(message, "grad_norm", "LOG_COLUMNS") and "write" not in message


@pytest.mark.parametrize("last_row", ["", "1", "12,10.5"])
def test_resume_keeps_log_rows_by_step(last_row):
    run_tiny(out="a", steps=4)
    header, *rows = Path("a/log.csv").read_text().splitlines(keepends=True)
    kept_rows = header + rows[0] + rows[3]
    Path("a/log.csv").write_text(
        f"{kept_rows}\n4,1,,1,1,1\n{last_row}", "utf-8-sig", newline="\r\n"
    )
    contents = Path("a/log.csv").read_bytes()
    train_gpt.run(resume="a", steps=6)
    assert read_log_column("a", "step") == [0, 3, 4, 5]
    assert Path("a/log.csv").read_text().startswith(kept_rows)
    assert Path("a/log_step4.csv").read_bytes() == contents


def test_log_has_header_and_one_row_for_each_step():
    run_tiny(out="a", val_fraction=0.2)
    header, *rows = Path("a/log.csv").read_text().splitlines()
    assert header == "step,loss,val_loss,lr,step_ms,tokens_per_sec" and len(rows) == 6
