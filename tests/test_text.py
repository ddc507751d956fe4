"""From a file to tokens, and from tokens to the terminal."""

import http.server
import os
import random
import shutil
import subprocess
import threading
from pathlib import Path
from unittest.mock import Mock

import pytest
import tiktoken
import torch
from support.helpers import (
    TINY,
    assert_same_run,
    contains_words,
    get_tokenizer_paths,
    list_filenames,
    read_checkpoint,
    run_cli,
    run_tiny,
    start_cli,
)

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


def test_print_rank0_replaces_control_codes(capsys):
    train_gpt.print_rank0("a\x1b[2J\r\tb\udcff")
    assert capsys.readouterr().out == "a�[2J�\tb�\n"


def test_run_survives_closed_stdout():
    options = dict(env=os.environ | dict(PYTHONUNBUFFERED=""), stderr=subprocess.PIPE)
    with start_cli(
        TINY | dict(out="a", log_every=1), ready_prefix="using device", **options
    ) as process:
        process.stdout.close()
        assert process.stderr.read() == "" and process.wait(60) == 0
    assert read_checkpoint("a")["step"] == 6


def test_sample_prints_on_ascii_stdout():
    settings = TINY | dict(prompt="Grüße", sample_tokens=2, save=False)
    output = run_cli(settings, env=os.environ | dict(PYTHONIOENCODING="ascii")).stdout
    assert "sample:\nGr??e" in output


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


def test_load_tokenizer_reads_local_directory():
    os.mkdir("local")
    for path in get_tokenizer_paths():
        shutil.copy(path, "local")
    tokens = load_tokens(Settings(input="text.txt", tokenizer="local"))
    assert torch.equal(tokens, load_tokens(Settings(input="text.txt")))


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A fake huggingface.co on loopback, and an empty home directory."""
    files = {path.name: path.read_bytes() for path in get_tokenizer_paths()}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.request_lines.append(self.requestline)
            self.send_response(503 if server.state == "down" else 200)
            self.end_headers()
            self.wfile.write(
                files[Path(self.path).name] if server.state == "healthy" else b"<html>"
            )

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.request_lines = []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HOME", str(tmp_path / "home"))
        monkeypatch.delenv("TIKTOKEN_CACHE_DIR", raising=False)
        yield server
        server.shutdown()


def test_load_tokenizer_verifies_and_caches_download(hub):
    for state, reason in (("down", "503"), ("corrupt", "Hash mismatch")):
        hub.state = state
        assert contains_words(run_cli(TINY, check=False).stderr, "tokenizer", reason)
    for state in ("healthy", "down"):
        hub.state = state
        run_cli(TINY | dict(show_batch=True))
    assert len(list_filenames("home/.cache/train_gpt")) == 2


def test_load_tokenizer_handles_unwritable_home_and_trailing_slash(hub, monkeypatch, tmp_path):
    hub.state = "healthy"
    Path("home").touch()  # not even root can create a directory in a file
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("HF_ENDPOINT", os.environ["HF_ENDPOINT"] + "/")
    assert "---->" in run_cli(TINY | dict(show_batch=True)).stdout
    assert hub.request_lines[0].startswith("GET /openai-community/gpt2/resolve/main/merges.txt ")


def test_load_tokenizer_uses_default_host_for_empty_endpoint(monkeypatch):
    monkeypatch.setenv("HF_ENDPOINT", "")
    download = Mock(side_effect=OSError)
    monkeypatch.setattr(train_gpt, "data_gym_to_mergeable_bpe_ranks", download)
    with pytest.raises(UserError):
        train_gpt.load_tokenizer.__wrapped__("")
    assert download.call_args.args[0].startswith("https://huggingface.co/openai-community/gpt2/")


def test_run_copies_script_in_ascii_locale():
    ascii_locale = dict(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    run_cli(TINY | dict(out="a"), env=os.environ | ascii_locale)
    assert Path("a/script.py").read_bytes() == Path(train_gpt.__file__).read_bytes()


def test_load_tokenizer_needs_no_argument(tokenizer):
    assert train_gpt.load_tokenizer().encode("Grüße") == tokenizer.encode("Grüße")
