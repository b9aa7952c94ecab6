"""The automatic scheduler. It uses the public primitives alone."""
