"""Runs models on a GPU, through CUDA's driver or OpenCL."""
