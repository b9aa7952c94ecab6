"""The command line, the tuner, the quantiser and batches on Ray."""
