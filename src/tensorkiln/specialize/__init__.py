"""Compiles a model for what its inputs turn out to be."""
