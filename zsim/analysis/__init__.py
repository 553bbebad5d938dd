"""These questions about a job take more than one simulation to answer."""
