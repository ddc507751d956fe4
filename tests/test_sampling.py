"""The KV cache, token sampling and streaming output."""

import os
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers
from support.helpers import decode_greedy, make_tiny_model, run_tiny

import train_gpt
from train_gpt import Settings, sample_token


@pytest.mark.parametrize("prompt_length", [1, 5, 32, 50])
def test_greedy_decoding_matches_transformers(prompt_length, tokenizer):
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, n_positions=32)
    hf_model = transformers.GPT2LMHeadModel(config).eval()
    for parameter in hf_model.parameters():  # so that every token in the window matters
        parameter.data += 0.5 * torch.randn_like(parameter)
    hf_model.save_pretrained("hf")
    model = train_gpt.run(init_from="hf", steps=0, sample_tokens=0, device="cpu")

    tokens = tokenizer.encode(Path("text.txt").read_text())[:prompt_length]
    prompt = tokenizer.decode(tokens)
    for _ in range(60):
        expected_logits = hf_model(torch.tensor([tokens[-32:]])).logits[0, -1]
        tokens.append(int(expected_logits.argmax()))

    passes = []
    with model.register_forward_hook(lambda _, __, output: passes.append(output[0][0])):
        text = train_gpt.sample(model, prompt, sample_tokens=60, temperature=0, precision="bf16")
    assert text == tokenizer.decode(tokens)
    torch.testing.assert_close(
        passes[-1][-1], expected_logits, atol=1e-4, rtol=0
    )  # so it was in fp32
    assert sum(len(logits) == 1 for logits in passes[-60:]) >= 32 - prompt_length  # by the cache


def test_sample_is_thread_safe():
    model = make_tiny_model()

    def sample_scene(number):
        return train_gpt.sample(model, f"Scene {number}", sample_tokens=20)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(sample_scene, range(12))) == list(map(sample_scene, range(12)))
    assert model.training


def test_sample_stays_within_trained_length(capsys):
    cycle = " one two three four five six seven"
    Path("text.txt").write_text(cycle * 100)
    sampling_settings = dict(prompt=" one", sample_tokens=41, temperature=0)
    run_tiny(out="a", n_embd=32, steps=80, **sampling_settings)
    train_gpt.run(init_from="a", steps=0, **sampling_settings)
    assert capsys.readouterr().out.count(f"sample:\n{cycle * 6}\n") == 2


def test_trained_length_follows_T_of_fine_tuning():
    assert run_tiny(out="a", T=16, steps=1).trained_length == 16
    assert run_tiny(init_from="a", T=4, steps=0).trained_length == 16
    assert run_tiny(init_from="a", out="b", T=4, steps=1).trained_length == 4
    assert train_gpt.run(resume="b", steps=2).trained_length == 4
    assert run_tiny(init_from="b", T=24, steps=0).trained_length == 4
    assert run_tiny(init_from="b", T=24, steps=1).trained_length == 24


def test_sample_has_new_format_after_fine_tuning_at_shorter_T(add_pre_forward_hook):
    run_tiny(out="a", n_embd=32, T=32, steps=1)
    cycle = " one two three four five six seven"
    Path("other.txt").write_text(cycle * 100)
    model = run_tiny(init_from="a", input="other.txt", n_embd=32, steps=100, lr=0.003, save=False)

    lengths = []
    add_pre_forward_hook(lambda model, x: lengths.append(model.cache_position + x.size(1)))
    assert train_gpt.sample(model, " one", sample_tokens=41, temperature=0) == cycle * 6
    assert max(lengths) == 8


def test_sample_token_applies_temperature_and_top_k():
    logits, rng = torch.tensor([1.0, 6, 3, 0.5]).double().log(), torch.Generator().manual_seed(0)

    def sample_frequencies(**settings):
        counts = Counter(sample_token(logits, Settings(**settings), rng) for _ in range(2000))
        return [counts[token] / 2000 for token in range(4)]

    assert (
        sample_frequencies(temperature=0)
        == sample_frequencies(top_k=1)
        == sample_frequencies(temperature=1e-9)
        == [0, 1, 0, 0]
    )
    assert sample_frequencies(top_k=0) == pytest.approx(
        [1 / 10.5, 6 / 10.5, 3 / 10.5, 0.5 / 10.5], abs=0.03
    )
    assert sample_frequencies(top_k=2, temperature=0.5) == pytest.approx([0, 0.8, 0.2, 0], abs=0.03)


def test_print_samples_streams_whole_characters(tokenizer, monkeypatch, capsys):
    printed, tokens = [], iter([*tokenizer.encode("a 語😀"), 50256])

    def return_next_token(*_):
        printed.append(capsys.readouterr().out)
        return next(tokens)

    monkeypatch.setattr(train_gpt, "sample_token", return_next_token)
    train_gpt.print_samples(make_tiny_model(), Settings(prompt=""))
    assert len(printed) > 5 and printed[:2] == ["sample:\n", "a"]
    assert "".join(printed) == "sample:\na 語😀"


def test_sample_stops_at_end_of_text_token():
    Path("text.txt").write_text("one two three<|endoftext|>" * 100)
    model = run_tiny(n_embd=32, steps=60, save=False)
    assert train_gpt.sample(model, "one", temperature=0) == "one two three"
    assert train_gpt.sample(model, "", temperature=0, sample_tokens=2) == "one two"


def test_sample_skips_end_of_text_after_blank_prompt(capsys):
    Path("in").mkdir()
    for i in range(60):
        Path(f"in/{i}.txt").write_text("one two three\n")
    model = run_tiny(
        input="in", n_embd=32, steps=80, samples=5, sample_tokens=9, top_k=1, shuffle=True
    )
    assert capsys.readouterr().out.split("sample:\n")[1:] == ["\none two three\n\n"] * 5
    assert train_gpt.sample(model, "three\n") == "three\n"


def test_sample_equals_first_printed_sample_for_each_seed(capsys):
    printed = []
    for seed in (1, 2):
        settings = dict(prompt="Hello", sample_tokens=6, samples=5, seed=seed)
        model = run_tiny(dropout=0.5, **settings) if seed == 1 else load_first_run(**settings)
        printed += capsys.readouterr().out.split("sample:\n")[1:]
        assert printed[-5] == train_gpt.sample(model, "Hello") + "\n"
    assert len(set(printed)) == 10


def load_first_run(**settings):
    return train_gpt.run(init_from="runs/1", steps=0, **settings)


def test_sample_accepts_model_built_without_run(tokenizer):
    model = make_tiny_model()
    expected = tokenizer.decode(decode_greedy(model, tokenizer.encode("Hi there"), 9))
    settings = dict(temperature=0, sample_tokens=9, precision="fp32")
    assert train_gpt.sample(model, "Hi there", **settings) == expected


def test_sampling_without_steps_needs_no_input_and_writes_nothing(capsys):
    run_tiny(out="a", sample_tokens=8, prompt="Hello")
    final_sample = capsys.readouterr().out.split("sample:\n")[1]
    os.remove("text.txt")
    settings = dict(sample_tokens=8, prompt="Hello", device="cpu", precision="fp32")
    train_gpt.run(init_from="a", steps=0, input="text.txt", **settings)
    assert capsys.readouterr().out.split("sample:\n")[1] == final_sample != "Hello\n"
    assert os.listdir() == ["a"]


@pytest.mark.parametrize("ending", ["\n", "\n\n", "\n\n\n", " \n\n", ".\n\t\n"], ids=repr)
def test_prompt_has_the_tokens_of_the_training_text(ending, tokenizer, add_pre_forward_hook):
    inputs = []
    add_pre_forward_hook(lambda _, x: inputs.append(x[0].tolist()))
    train_gpt.sample(make_tiny_model(), f"Q: name red{ending}", sample_tokens=1)
    assert inputs[-1] + tokenizer.encode("A") == tokenizer.encode(f"Q: name red{ending}A")


def test_sample_excludes_padding_ids():
    model = run_tiny(vocab_size=50304, steps=1, save=False)
    model.lm_head.register_forward_hook(
        lambda _, __, output: output + 99 * (torch.arange(50304) > 50256)
    )
    assert len(train_gpt.sample(model, "", sample_tokens=9)) >= 9  # a padding id has no text
