"""An audit and a run on real numbers check that a sharded update equals the unsharded one."""
