"""After the fact: why a job ran out of memory, or why its step takes another time."""
