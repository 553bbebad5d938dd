"""Each training tool's keys, read into a scenario and written from a plan."""
