"""Source patches that simulate a reader's edits, as (old, new) string pairs."""

import importlib.util
import re
from pathlib import Path

import train_gpt
from support.helpers import SCRIPT

SOURCE = SCRIPT.read_text("utf-8")
TIE = "self.wte.weight = self.lm_head.weight"
UNTIED_HEAD = (TIE, "pass")
HEAD_BIAS = ("bias=False", "bias=True")


def import_patched_script(*edits, **settings):
    """Write a copy of the script with these edits and settings, and import it."""
    source = SOURCE
    setting_patches = [
        patch_setting(name, annotated=True, value=value) for name, value in settings.items()
    ]
    for old, new in [*edits, *setting_patches]:
        assert old in source, old
        source = source.replace(old, new, 1)
    path = Path(f"edited{len(list(Path().glob('edited*.py')))}.py").resolve()
    path.write_text(source, "utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.load_tokenizer = train_gpt.load_tokenizer  # reuses the cached tokenizer
    return module


def patch_setting(name, value, annotated=False):
    line = re.search(rf"(?m)^    {name}(: \w+) = .*?  #", SOURCE)
    return line[0], f"    {name}{line[1] if annotated else ''} = {value!r}  #"


def add_setting(line):
    return "    seed:", f"    {line}\n    seed:"


def add_top_level_code(code):
    """Add code after the presets and the imports, and before the MLP."""
    return "class MLP(", f"{code}\n\n\nclass MLP("


def replace_model(code):
    start = SOURCE.index("class CausalSelfAttention")
    return SOURCE[start : SOURCE.index("def load_tokens")], code


def append_to_init(code):
    return TIE, f"{TIE}; {code}"


def replace_layer(name, class_name):
    """Replace a layer's class, and keep the same arguments."""
    return re.search(rf"self\.{name} = nn\.\w+", SOURCE)[0], f"self.{name} = {class_name}"


def replace_activation(expression):
    """Replace GELU with an expression of x."""
    return "F.gelu(", f"(lambda x, approximate: {expression})("


def replace_attention_arguments(arguments):
    return "is_causal=T > 1", arguments


def use_sliding_window_attention(size):
    return replace_attention_arguments(f"attn_mask=torch.ones(T, T).tril().triu({1 - size}).bool()")


def replace_block_input(expression):
    return "block(x)", f"block({expression})"


def replace_head_input(expression):
    """Replace lm_head's input with an expression of x, the output of ln_f."""
    return "x = self.ln_f(x)", f"x = self.ln_f(x); x = {expression}"


def replace_loss(expression):
    """Replace the loss with an expression of the flattened logits and targets."""
    return "F.cross_entropy(", f"(lambda logits, targets: {expression})("


def replace_returned_logits(expression, with_targets):
    loss = "F." if with_targets else "None"
    return f"return logits, {loss}", f"return {expression}, {loss}"


def replace_call(name, replacement):
    """Replace the first call of this name, with its arguments."""
    arguments = r"\((?:[^()]|\([^()]*\))*\)"
    return re.search(rf"(?<!class )(?<!def )\b{name}{arguments}", SOURCE)[0], replacement


def insert_before_loop(line):
    return "for step in session", f"{line}\n    for step in session"


def insert_before_forward(line):
    return "with autocast(", f"{line}\n            with autocast("


def insert_before_update(line):
    return "optimizer.step()", f"{line}\n        optimizer.step()"


def insert_after_step(line):
    return "return session.", f"    {line}\n    return session."
