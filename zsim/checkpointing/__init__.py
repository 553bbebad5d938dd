"""What several frameworks share in starting up, saving, resuming and exporting.

Start at `formats.py`. A `Format` names its functions from `files.py` (the bytes that each rank
writes), `saving.py`, `loading.py`, `full_state.py` and `export.py`. A framework's own formats are
in its `checkpoints.py`. To "write" a save is to add its operations to the stage's program.
"""
