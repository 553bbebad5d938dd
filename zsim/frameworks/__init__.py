"""The seven frameworks, each of which lays out a job's state and hooks into its training step.

`framework.py` says what one declares, and `registry.py` lists them. Read `ddp.py` first: it is the
smallest. A larger framework is a package, whose files are named alike:

    __init__.py     its `FRAMEWORK`: the layout of its state, its fixes and its search space
    hooks.py        what it does during a step
    options.py      its own settings, under `sharding.options`
    config.py       how those decide the scenario's other settings
    checkpoints.py  its checkpoint formats
"""
