"""The slow part of the command's startup, which the fork server runs once."""

import gc
import os

import torch._dynamo  # noqa: F401 (which an optimizer's constructor imports)

import train_gpt

train_gpt.load_tokenizer("")
train_gpt.configure_malloc()  # for released scripts too
os.fsync = lambda _file: None  # see skip_fsync in conftest.py
gc.freeze()  # a collection in a fork would copy every page
