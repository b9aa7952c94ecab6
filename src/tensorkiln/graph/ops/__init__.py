"""Operators, each defined only by its tensor expression."""
