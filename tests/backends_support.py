"""The study's notebook as a module, and small layers to give it."""

import ast
import functools
from types import SimpleNamespace

import torch
from support import CPU
from transformers_support import config_of

from labkit.study.catalog import find_notebook
from labkit_studies.attention_backends.layer import build_layer
from labkit_studies.attention_backends.models import Model


@functools.cache
def notebook():
    """The notebook's imports, functions and constants, without running its study."""
    names = {"timing": {"samples": 1}}
    for source, _ in find_notebook("attention_backends").cells:
        tree = ast.parse(source)
        kept = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in tree.body:
            is_constant = isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).isupper()
            if is_constant or isinstance(node, ast.FunctionDef):
                kept.append(node)
        exec(compile(ast.Module(kept, []), "<cell>", "exec"), names)
    return SimpleNamespace(**names)


def named(kind="llama", **changes):
    return Model(kind, config_of(kind, **changes).to_dict(), None, "made up")


def layer_of(kind="llama", device=CPU, index=None, **changes):
    dtype = torch.float32 if device == CPU else torch.bfloat16
    return build_layer(named(kind, **changes), index, dtype, device)
