"""Turns loops that are bound to blocks and threads into launches of kernels on a GPU."""
