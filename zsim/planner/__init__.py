"""The planner searches for the fastest or cheapest settings that fit."""
