"""`tensorkiln check`: all that keeps a model from compiling."""
