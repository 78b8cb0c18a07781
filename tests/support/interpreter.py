"""Adjusts Triton's interpreter, which runs the kernels in tests when there is no GPU."""

from dataclasses import replace


def adjust_interpreter():
    from triton.runtime import interpreter  # only after TRITON_INTERPRET is set

    _allow_run_time_ranges(interpreter)
    _patch_the_language_once_a_launch(interpreter)
    # It would redo all 32-bit arithmetic in 64 bits, for assertions that only its debug mode makes.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _allow_run_time_ranges(interpreter):
    """Triton 3.6 turns a loop bound into an int in a way that NumPy 2.4 refuses."""
    patch_tensor = interpreter._patch_lang_tensor

    def patch_index_too(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = patch_index_too


def _patch_the_language_once_a_launch(interpreter):
    """Triton patches all of `triton.language` again for each call of a device function, which is most of its time."""
    patch_language, launch, patched_for = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def patch_once(function):
        if function.__module__ not in patched_for:
            patched_for.add(function.__module__)
            return patch_language(function)
        return None

    def launch_afresh(*arguments, **options):
        patched_for.clear()
        return launch(*arguments, **options)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
