"""The automatic schedules for a CPU."""
