"""From text files to tokens."""

import os
import random
from pathlib import Path

import pytest
import tiktoken
from support.helpers import assert_same_run, contains_words, run_tiny

import train_gpt
from train_gpt import Settings, UserError, load_tokens

TEXT = "Grüße, naïve café.\nIt's two lines.\n\n<|endoftext|>Next document\n"


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "file_encoding, setting",
    [("utf-8", "utf-8"), ("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("cp1252", "cp1252")],
)
def test_load_tokens_handles_encodings_and_newlines(file_encoding, setting, newline, tokenizer):
    path = Path("ödd name, 100% [1].txt")
    path.write_text(TEXT, encoding=file_encoding, newline=newline)
    tokens = load_tokens(Settings(input=str(path), encoding=setting))
    assert tokens.tolist() == tokenizer.encode(TEXT, allowed_special="all")
    assert 50256 in tokens.tolist() and tokens.element_size() == 2


def test_load_tokens_is_independent_of_chunk_size(tokenizer, monkeypatch):
    rng = random.Random(0)
    parts = [
        *" \n\t\r\x1c\x85\xa0\u3000.,!'|<>_-/:@1²٣é中文，。！😀\u0301",
        *("  ", "\n\n", "'s", "'ll", "'l", "word", "The", "42", "...", "<|endoftext|>"),
    ]
    for _ in range(1500):
        text = "".join(rng.choices(parts, k=rng.randint(0, 60)))
        Path("text.txt").write_bytes(text.encode())
        monkeypatch.setattr(train_gpt, "CHUNK_SIZE", rng.randint(1, 9))
        expected = tokenizer.encode(Path("text.txt").read_text("utf-8"), allowed_special="all")
        assert load_tokens(Settings(input="text.txt")).tolist() == expected, repr(text)


def test_read_chunks_splits_long_chinese_line(tokenizer):
    text = "天地玄黄，宇宙洪荒。" * 120_000
    Path("text.txt").write_text(text, "utf-8")
    assert load_tokens(Settings(input="text.txt")).tolist() == tokenizer.encode(text)


@pytest.mark.parametrize(
    "content, expected_words",
    [
        (b"", [0, 33]),
        (b"one two three", [3, 33]),
        ("café au lait".encode("cp1252"), ["text.txt", "0xe9", "offset 3", "encoding", "cp1252"]),
        ("hello".encode("utf-16"), ["text.txt", "0xff", "offset 0", "encoding", "utf-16"]),
        ("Grüße ".encode() * 50_000 + b"it\x92s here", ["text.txt", "0x92", "offset 400002"]),
        ("aü".encode()[:-1], ["text.txt", "0xc3", "offset 1"]),
        (b"a" + b" " * 1_100_000 + b"b", ["text.txt", "tokenizer"]),
        (b"a" * 3_000_000, ["text.txt", "tokenizer"]),
    ],
    ids=["empty", "short", "cp1252", "utf-16", "invalid byte", "truncated", "spaces", "letters"],
)
def test_run_rejects_invalid_text(content, expected_words, run_expecting_error, forbid_forward):
    Path("text.txt").write_bytes(content)
    assert contains_words(run_expecting_error(), *expected_words)
    assert not Path("runs").exists()


@pytest.mark.parametrize("spaces", [800_000, 900_000, 990_000, 1_040_000])
def test_load_tokens_reads_or_rejects_long_whitespace(spaces, tokenizer):
    Path("text.txt").write_text("a" + " " * spaces + "b c")
    try:
        tokens = load_tokens(Settings(input="text.txt"))
    except UserError as error:
        assert "text.txt" in str(error) and spaces > 850_000
    else:
        assert tokenizer.decode(tokens.tolist()) == Path("text.txt").read_text()


def test_load_tokens_rejects_ids_above_uint16(monkeypatch):
    ranks = {bytes([byte]): byte for byte in range(256)} | {b"th": 68_599}
    larger = tiktoken.Encoding("big", pat_str=r"\w+|\W", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(train_gpt, "load_tokenizer", lambda _: larger)
    with pytest.raises(ValueError):
        load_tokens(Settings(input="text.txt"))


def test_run_rejects_invalid_paths_and_encodings(run_expecting_error, forbid_forward):
    assert contains_words(run_expecting_error(input="missing.txt"), "missing.txt", "input")
    os.mkdir("empty")
    assert contains_words(run_expecting_error(input="empty"), "empty", "input")
    assert contains_words(run_expecting_error(encoding="klingon"), "encoding", "klingon")
    assert contains_words(run_expecting_error(tokenizer="."), "tokenizer", "merges.txt")
    os.truncate("text.txt", 8 * 10**9 + 1)
    assert contains_words(run_expecting_error(), "text.txt", "8 GB")


def write_files(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "utf-8-sig", newline="\r\n")


def test_read_text_joins_directory_in_path_order(tokenizer, capsys):
    expected_files = {
        ".in/A.MD": "one\n",
        ".in/b/z.Txt": "twö  ",
        ".in/b.txt": "",
        ".in/c.md/d.md": TEXT,
    }
    write_files({name: "no" for name in (".in/.a.txt", ".in/.git/b.txt", ".in/c.py", ".in/txt")})
    write_files(dict(reversed(expected_files.items())))
    Path(".in/loop").symlink_to(".")
    expected = tokenizer.encode(
        "<|endoftext|>".join(expected_files.values()), allowed_special="all"
    )
    assert load_tokens(Settings(input=".in")).tolist() == expected
    assert "reading .in (files: 4)\n" in capsys.readouterr().out


def test_glob_input_matches_any_suffix_and_resumes(tokenizer, monkeypatch):
    expected_files = {
        "src/a.py": "import b\n" * 30,
        "src/b/c.py": "twö = 2\n" * 30,
        "src/z.py": "z",
    }
    others = {name: "no" for name in ("src/a.txt", "src/.venv/d.py", "e.py")}
    write_files({f"odd [1]/{name}": text for name, text in (expected_files | others).items()})
    monkeypatch.chdir("odd [1]")
    Path("src/loop").symlink_to(".")
    expected = tokenizer.encode(
        "<|endoftext|>".join(expected_files.values()), allowed_special="all"
    )
    assert load_tokens(Settings(input="src/**/*.py")).tolist() == expected
    run_tiny(input="src/**/*.py", out="a", steps=3)
    run_tiny(input="src/**/*.py", out="b")
    monkeypatch.chdir("a")
    train_gpt.run(resume=".", steps=6)
    assert_same_run(".", "../b")


@pytest.mark.parametrize("pattern", ["src/**/*.rs", "nowhere/*.py"])
def test_read_text_rejects_glob_without_matches(pattern, run_expecting_error):
    write_files({"src/a.py": "one"})
    assert pattern in run_expecting_error(input=pattern)


@pytest.mark.parametrize(
    "source, out",
    [("**/*.py", "runs/a"), ("**/*", "src/a"), ("**/*.py", "."), (".", "."), (".", "a")],
)
def test_find_files_excludes_run_files(source, out):
    write_files({"src/script.py": "import this\n" * 30})
    run_tiny(input=source, out=out, steps=3)
    if out != ".":
        write_files({f"{out}/notes.md": "This run went well."})
    Path(out, "script.py").write_text("an earlier version, which the resume keeps")
    train_gpt.run(resume=out, steps=6)
    run_tiny(input=source, out="b")
    assert_same_run(out, "b")


def test_directory_input_resumes_and_errors_name_the_file(run_expecting_error):
    write_files({"in/a.txt": "one two " * 30, "in/b.md": "three four " * 30})
    run_tiny(input="in", out="a", steps=3)
    train_gpt.run(resume="a", steps=6)
    run_tiny(input="in", out="b")
    assert_same_run("a", "b")
    write_files({"in/c.txt": "new"})
    assert contains_words(run_expecting_error({}, resume="a", steps=7), "input")
    Path("in/c.txt").write_text("café", "cp1252")
    assert "in/c.txt" in run_expecting_error(input="in")
    Path("in/c.txt").write_text("a" * 2_000_000)
    assert "in/c.txt" in run_expecting_error(input="in")
    for name in ("in/a.txt", "in/b.md"):
        os.truncate(name, 4 * 10**9)
    assert "8 GB" in run_expecting_error(input="in")
