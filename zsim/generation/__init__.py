"""The inference engine of an RL step: what it holds, and how long it takes to generate."""
