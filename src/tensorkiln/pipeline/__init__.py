"""The one list of passes, from a model or a kernel to an artifact."""
