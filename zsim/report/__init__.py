"""Results for people: terminal text, plots, traces and pages."""
