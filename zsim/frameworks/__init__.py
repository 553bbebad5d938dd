"""Program writers: each turns a job into an ownership map and plain operations."""
