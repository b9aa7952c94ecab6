"""From a source to a Graph."""
