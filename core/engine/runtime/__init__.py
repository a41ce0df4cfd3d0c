"""The loop that schedules, submits and updates, and the ways to reach it."""
