"""Schedules: the primitives that shape loops, and the rules that choose them."""
