"""The ownership map, the strategies that make one, and its balance."""
