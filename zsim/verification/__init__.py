"""Proof that a sharded update equals the unsharded one: an audit, and a run on real numbers."""
