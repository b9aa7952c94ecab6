"""Loads and runs compiled code. Nothing here imports the compiler."""
