"""Spare Triton's interpreter some work that changes no result, and slows the tests."""

import dataclasses
import functools
import inspect

from triton.language.core import is_builtin
from triton.runtime import interpreter


@functools.cache
def builtin_names(module):
    return [name for name, _ in inspect.getmembers(module, is_builtin)]


def patch_builtins(module, *rest):
    """Triton's own searches the whole module again at every call of a device function."""
    for name in builtin_names(module):
        if is_builtin(member := getattr(module, name)):
            interpreter._patch_attr(module, name, member, *rest)


def quicken():
    builder = interpreter.interpreter_builder
    # Without `debug`, the interpreter computes its overflow checks and then drops them.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)
    interpreter._patch_builtin = patch_builtins
