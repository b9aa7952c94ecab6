"""From lowered kernels to the Program: the entry point and its memory."""
