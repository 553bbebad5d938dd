"""What a run means: peaks, verdict, step time and tables."""
