"""The delegate for MediaTek's Neuron Adapter."""
