"""One training step: its actions, the interpreter that follows them, and what frameworks share.

Start at `actions`, which lists a step, and `interpreter`, which calls a framework's `hooks`.
"""
