"""Runs subgraphs on accelerators."""
