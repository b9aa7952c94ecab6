"""The Graph level: operator calls, and the passes that see operator names."""
