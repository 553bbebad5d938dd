"""Each training tool has a module whose `TOOL` reads its keys and writes a plan into them.

A `put_` function fills in the draft scenario, and a `write_` function edits the job's keys.
"""
