"""Finds the parts of a Graph that a delegate can run, and cuts them out."""
