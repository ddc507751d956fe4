import os
from functools import cache
from pathlib import Path

if "PYTEST_XDIST_WORKER" in os.environ:  # before torch is imported; subprocesses inherit it
    os.environ["OMP_NUM_THREADS"] = "1"

# A hub mirror may set a timeout of years, which overflows in httpx2 2.19. Cap it at one day.
if int(os.getenv("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"

import pytest
import transformers
from support.helpers import SCRIPT, TINY, format_flags, make_reference_tokenizer

import train_gpt


def get_corpus_path(variable):
    """The chapter and its texts are not in the repository, so environment variables name them."""
    if not os.environ.get(variable):
        pytest.skip(f"set {variable} to the path of that text")
    return Path(os.environ[variable])


@pytest.fixture
def shakespeare():
    return get_corpus_path("TINY_SHAKESPEARE")


@pytest.fixture
def chapter():
    return get_corpus_path("THE_CHAPTER").read_text("utf-8")


@pytest.fixture
def verdict():
    return get_corpus_path("THE_VERDICT")


@pytest.fixture(scope="session")
def tokenizer():
    return make_reference_tokenizer()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run each test in a directory that contains only text.txt, of about 400 tokens."""
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text(SCRIPT.with_name("input.txt").read_text()[:1300])


@pytest.fixture
def run_expecting_error():
    """Run the command with these settings, and return its one-line error message."""

    def run(base=TINY, script=train_gpt, **settings):
        with pytest.raises(SystemExit) as exit_info:
            script.main(format_flags(base | settings))
        message = exit_info.value.code
        assert isinstance(message, str) and "\n" not in message
        return message

    return run


@pytest.fixture
def add_pre_forward_hook(monkeypatch):
    """Patch GPT.forward to call function(model, x) first."""

    def install_hook(function, forward=train_gpt.GPT.forward):
        def forward_with_hook(model, x, targets=None):
            function(model, x)
            return forward(model, x, targets)

        monkeypatch.setattr(train_gpt.GPT, "forward", forward_with_hook)

    return install_hook


@pytest.fixture
def forbid_model_construction(monkeypatch):
    monkeypatch.setattr(train_gpt, "GPT", lambda config: pytest.fail("the model was built"))


@pytest.fixture
def forbid_forward(add_pre_forward_hook):
    add_pre_forward_hook(lambda *_: pytest.fail("the model ran"))


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    """It is slow, and matters only after a power failure. Launched processes still call it."""
    monkeypatch.setattr(os, "fsync", lambda _file: None)


@pytest.fixture(autouse=True, scope="session")
def cache_hub_tokenizer():
    """Each export loads it twice, which takes longer than a tiny run."""
    load = transformers.GPT2Tokenizer.from_pretrained
    load_cached = cache(load)

    def from_pretrained(source, *args, **options):
        return (
            load_cached(source)
            if source == train_gpt.GPT2 and not options
            else load(source, *args, **options)
        )

    transformers.GPT2Tokenizer.from_pretrained = staticmethod(from_pretrained)
