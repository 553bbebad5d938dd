"""The command line. Every command is arguments in, a call to `api`, and a report out."""
