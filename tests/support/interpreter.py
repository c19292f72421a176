"""Spares Triton's interpreter the work that has no effect on a kernel's result."""

import dataclasses
import functools


@functools.cache
def speed_up():
    from triton.runtime import interpreter

    # It repeats each integer operation in 64 bits, for an assertion that only `debug` evaluates.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches the whole language at each call of a helper. That lasts until the launch ends.
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    def launch_anew(*arguments, **constants):
        patched.clear()
        return launch(*arguments, **constants)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_anew
