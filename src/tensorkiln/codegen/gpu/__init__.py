"""Kernels for a GPU as CUDA C or OpenCL C, and the entry point that launches them."""
