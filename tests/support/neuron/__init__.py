"""A strict stand-in for MediaTek's Neuron Adapter library, and models to run on it."""
