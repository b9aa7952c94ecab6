"""`tensorkiln inspect`: what a model is compiled to."""
