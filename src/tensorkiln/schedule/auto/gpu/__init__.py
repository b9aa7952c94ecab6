"""The automatic schedules for a GPU, through the public primitives alone."""
