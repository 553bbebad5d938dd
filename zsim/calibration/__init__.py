"""This package fits a cluster's constants to measurements of it. Start at `fit`."""
