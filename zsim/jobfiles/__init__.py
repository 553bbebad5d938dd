"""This package reads a user's job files into a scenario, and writes a plan back into them.

To read, start at `reading`: `job_file` detects the tool, whose module in `tools` turns the job's
`Keys` into a `Draft` scenario. To write, start at `launch.settings`.
"""
