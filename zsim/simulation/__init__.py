"""From a scenario to its outcome: `prepare` the job, write its `phases`, and `run` them."""
