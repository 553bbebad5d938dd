"""The programs around training: start-up, save, resume and export."""
