"""Interruptible generation.

Each file NAME_engine.py in this folder is a value of `generator.engine`. It defines
`create(config, model_folder, on_gpu, context_tokens, thread, is_alone)`, which is called on `thread` and
returns an `Engine` (see protocol.py). The last two arguments may be ignored.
"""
