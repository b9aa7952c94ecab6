"""A compiled model as a C library."""
