"""Importing and exporting Hugging Face directories, checked against transformers."""

import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.edits import (
    HEAD_BIAS,
    UNTIED_HEAD,
    import_patched_script,
    replace_activation,
    replace_head_input,
    replace_layer,
)
from support.helpers import (
    CPU,
    TINY,
    RunsCode,
    contains_words,
    get_tokenizer_paths,
    read_checkpoint,
    read_log_column,
    run_tiny,
)
from support.processes import run_forked

import train_gpt


@pytest.fixture
def hf_model():
    torch.manual_seed(0)
    config = transformers.GPT2Config(n_layer=2, n_head=2, n_embd=16, n_positions=32)
    model = transformers.GPT2LMHeadModel(config).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained("hf")
    return model


def change_config(**change):
    path = Path("hf/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | change))


def assert_same_logits(model, hf_model):
    x = torch.randint(50257, (2, hf_model.config.n_positions))
    torch.testing.assert_close(model(x)[0], hf_model(x).logits, atol=1e-4, rtol=0)


def test_load_pretrained_matches_transformers_logits(hf_model):
    model = train_gpt.run(init_from="hf", steps=0, **CPU)
    assert model.wte.weight is model.lm_head.weight and model.trained_length == 32
    assert all(p.data_ptr() % 64 == 0 for p in model.parameters())
    assert_same_logits(model, hf_model)


def test_load_pretrained_accepts_unprefixed_keys_and_masks(hf_model):
    weights = load_file("hf/model.safetensors")
    legacy_weights = {k.removeprefix("transformer."): w.clone() for k, w in weights.items()}
    legacy_weights |= {
        "h.0.attn.bias": torch.ones(1, 1, 32, 32),
        "h.0.attn.masked_bias": torch.tensor(-1e4),
    }
    save_file(legacy_weights, "hf/model.safetensors")
    assert_same_logits(train_gpt.run(init_from="hf", steps=0, **CPU), hf_model)


@pytest.mark.parametrize("layout", ["shards", "pickle", "head only", "gelu_pytorch_tanh"])
def test_load_pretrained_accepts_other_file_layouts(layout, hf_model):
    weights = {k: w.clone() for k, w in hf_model.state_dict().items()}
    if layout == "gelu_pytorch_tanh":
        change_config(activation_function=layout)
    else:
        Path("hf/model.safetensors").unlink()
    if layout == "shards":
        hf_model.save_pretrained("hf", max_shard_size="10KB")
    if layout == "pickle":
        torch.save(weights, "hf/pytorch_model.bin")
    if layout == "head only":
        del weights["transformer.wte.weight"]
        save_file(weights, "hf/model.safetensors", metadata={"format": "pt"})
    assert_same_logits(train_gpt.run(init_from="hf", steps=0, **CPU), hf_model)


def test_load_pretrained_rejects_other_vocabulary(hf_model, run_expecting_error):
    merges, vocab = get_tokenizer_paths()
    ids = {token: 50256 - number for token, number in json.loads(vocab.read_bytes()).items()}
    Path("hf/vocab.json").write_text(json.dumps(ids))
    Path("hf/merges.txt").write_bytes(merges.read_bytes())
    assert contains_words(run_expecting_error({}, init_from="hf", steps=0), "hf", "tokenizer")


@pytest.mark.parametrize("vocab_size", [10, 30_000])
def test_load_pretrained_rejects_bert_tokenizer(vocab_size, hf_model, run_expecting_error):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *map(str, range(vocab_size))]
    vocab = {word: index for index, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocab).save_pretrained("hf")
    assert contains_words(
        run_expecting_error({}, init_from="hf", steps=0), "hf", "GPT-2's tokenizer"
    )


@pytest.mark.parametrize(
    "change",
    [
        dict(attn_implementation="flash_attention_2"),
        dict(_attn_implementation="flash_attention_2"),
        dict(dtype="bfloat16"),
    ],
    ids=str,
)
def test_load_pretrained_overrides_attention_and_dtype_in_config(change, hf_model, capsys):
    change_config(**change)
    assert_same_logits(train_gpt.run(init_from="hf", steps=0, **CPU), hf_model)
    assert "predictions" not in capsys.readouterr().out


def test_fingerprint_reports_pretrained_weights_that_are_not_loaded(hf_model, capsys):
    script = import_patched_script(replace_layer("c_fc", "partial(nn.Linear, bias=False)"))
    script.run(init_from="hf", steps=0, **CPU)
    assert "changes the predictions of hf" in capsys.readouterr().out


def test_load_pretrained_rejects_untied_head(hf_model, run_expecting_error):
    weights = {k: w.clone() for k, w in load_file("hf/model.safetensors").items()}
    weights["lm_head.weight"] = torch.randn(50257, 16)
    save_file(weights, "hf/model.safetensors", metadata={"format": "pt"})
    assert contains_words(run_expecting_error({}, init_from="hf", steps=0), "hf")


def test_load_pretrained_never_executes_code(hf_model, run_expecting_error):
    Path("hf/custom.py").write_text("open('ran', 'w')")
    change_config(auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    assert_same_logits(train_gpt.run(init_from="hf", steps=0, **CPU), hf_model)
    Path("hf/model.safetensors").unlink()
    torch.save({"wte.weight": RunsCode()}, "hf/pytorch_model.bin")
    assert contains_words(run_expecting_error({}, init_from="hf", steps=0), "hf")
    assert not Path("ran").exists()


def test_load_pretrained_reproduces_published_gpt2_loss(shakespeare, capsys):
    train_gpt.run(init_from="openai-community/gpt2", input=shakespeare, steps=1, save=False, **CPU)
    output = capsys.readouterr().out
    assert "predictions" not in output
    loss = output.split("step 0, loss: ")[1].split(",")[0]
    assert float(loss) == pytest.approx(4.713158, abs=1e-5)


def test_load_pretrained_lowers_default_lr(hf_model, capsys):
    settings = CPU | dict(input="text.txt", T=8, steps=2)
    train_gpt.run(init_from="hf", out="a", **settings)
    assert contains_words(capsys.readouterr().out, 5e-05)
    train_gpt.run(resume="a", steps=3)
    train_gpt.run(init_from="hf", out="b", lr=1e-3, **settings)
    assert read_log_column("a", "lr") == [5e-5] * 3 and read_log_column("b", "lr") == [1e-3] * 2
    assert read_checkpoint("b")["settings"]["n_embd"] == 16


def test_export_loads_in_transformers(tokenizer, capsys):
    prompt = "Grüße, my lord"
    model = run_tiny(out="a", export="a/hf", T=16, prompt=prompt, temperature=0, sample_tokens=5)
    expected = capsys.readouterr().out[:-1].split("sample:\n")[1]
    hf_model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        "a/hf", output_loading_info=True
    )
    assert not any(loading_info.values())
    assert_same_logits(model, hf_model)
    pipeline = transformers.pipeline("text-generation", "a/hf", device="cpu")
    output = pipeline(prompt, max_new_tokens=5, do_sample=False, clean_up_tokenization_spaces=False)
    assert output[0]["generated_text"] == expected
    assert pipeline(prompt)[0]["generated_text"].startswith(prompt)  # within its 16 positions

    config = json.loads(Path("a/hf/config.json").read_text())
    assert config["n_positions"] == config["n_ctx"] == pipeline.tokenizer.model_max_length == 16
    assert config["eos_token_id"] == hf_model.generation_config.eos_token_id == 50256
    assert_same_logits(train_gpt.run(init_from="a/hf", steps=0, **CPU), hf_model)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("umask, expected_mode", [(0o022, 0o644), (0o077, 0o600)])
def test_exported_files_follow_umask(umask, expected_mode):
    previous_umask = os.umask(umask)
    try:
        run_tiny(steps=1, export="b")
    finally:
        os.umask(previous_umask)
    modes = {path.name: path.stat().st_mode & 0o777 for path in Path("b").iterdir()}
    assert modes["model.safetensors"] == expected_mode and len(set(modes.values())) == 1


def test_pretrained_model_keeps_its_context_length_at_shorter_T(hf_model):
    settings = CPU | dict(input="text.txt", steps=1)
    assert train_gpt.run(init_from="hf", T=8, out="a", **settings).trained_length == 32
    assert train_gpt.run(resume="a", steps=2).trained_length == 32
    assert train_gpt.run(init_from="a", **settings).trained_length == 32


@pytest.mark.parametrize("edit", [replace_head_input("x * 1.01"), HEAD_BIAS, UNTIED_HEAD])
def test_export_rejects_edited_architecture(edit, run_expecting_error):
    assert contains_words(
        run_expecting_error(script=import_patched_script(edit), out="a", export="b"), "export"
    )
    assert read_checkpoint("a")["step"] == 6 and not Path("b").exists()


def test_edit_applies_to_pretrained_model(hf_model):
    script = import_patched_script(replace_activation("F.relu(x)"))
    with_relu = transformers.GPT2LMHeadModel.from_pretrained("hf", activation_function="relu")
    assert_same_logits(script.run(init_from="hf", steps=0, **CPU), with_relu)
    script.run(init_from="hf", input="text.txt", T=8, steps=1, out="a", **CPU)
    script.run(resume="a", steps=2)
    assert read_checkpoint("a")["step"] == 2


def test_import_transformers_reports_cause_of_failure():
    code = """
sys.modules["transformers.pytorch_utils"] = None  # which only the models import
for flag in ("--export=b", "--init-from=a/b"):
    try:
        t.main([*sys.argv[1:], flag])
    except SystemExit as error:
        print(error)
"""
    lines = run_forked(TINY, code).stdout.splitlines()
    assert len(lines) == 2 and all("pytorch_utils" in line for line in lines)


def test_export_supports_padded_vocabulary_and_local_tokenizer(tokenizer):
    Path("local").mkdir()
    for path in get_tokenizer_paths():
        Path("local", path.name).write_bytes(path.read_bytes())
    model = run_tiny(vocab_size=50304, tokenizer="local", export="b")
    assert_same_logits(model, transformers.AutoModelForCausalLM.from_pretrained("b"))
    text = Path("text.txt").read_text()
    assert transformers.AutoTokenizer.from_pretrained("b").encode(text) == tokenizer.encode(text)


@pytest.mark.parametrize(
    "change",
    [
        dict(tie_word_embeddings=False),
        dict(scale_attn_by_inverse_layer_idx=True),
        dict(layer_norm_epsilon=0.1),
        dict(vocab_size=100),
        dict(activation_function="relu"),
        dict(scale_attn_weights=False),
        dict(n_layer=3),
        dict(n_head=0),
    ],
    ids=str,
)
def test_load_pretrained_rejects_unsupported_config(change, hf_model, run_expecting_error):
    change_config(**change)
    assert contains_words(run_expecting_error({}, init_from="hf", steps=0), "hf")


def test_init_from_rejects_invalid_source(hf_model, run_expecting_error):
    assert contains_words(run_expecting_error(init_from="hf", n_layer=3), "n_layer", "hf")
    script = import_patched_script(n_layer=3)
    assert contains_words(run_expecting_error({}, script, init_from="hf", T=8), "n_layer", "hf")
    assert contains_words(run_expecting_error({}, init_from="hf"), "T", "block_size")
    for source in ("runs/9", "./no/such/directory"):
        assert source in run_expecting_error({}, init_from=source)
    Path("hf/model.safetensors").write_bytes(b"corrupt")
    assert contains_words(run_expecting_error({}, init_from="hf", T=8), "hf")
