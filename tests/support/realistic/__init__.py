"""Generated networks in the idioms of real exporters, and numpy as their oracle."""
