"""Importing this takes work that has no effect out of Triton's interpreter, which then runs far faster."""

from dataclasses import replace
from functools import cache

from triton.runtime import interpreter

# Its check of each integer operation for overflow ends in an assertion, which is dropped unless `debug` is set.
assert not interpreter.interpreter_builder.options.debug
interpreter.interpreter_builder.options = replace(interpreter.interpreter_builder.options, sanitize_overflow=False)

# It patches the language anew for each call in a kernel, though once for each module lasts to the end of the launch.
_patch_language, _launch, _patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}


def _patch_once(function):
    if (module := function.__globals__["__name__"]) not in _patched:
        _patched[module] = _patch_language(function)
    return _patched[module]


def _launch_afresh(*arguments, **options):
    _patched.clear()
    return _launch(*arguments, **options)


interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_afresh

# It builds its table of types for each look-up.
_numpy_type = interpreter._get_np_dtype
_scalar_type = cache(_numpy_type)
interpreter._get_np_dtype = lambda kind: _numpy_type(kind) if kind.scalar.is_ptr() else _scalar_type(kind.scalar)
