"""Reverse-mode gradients of tensor expressions, as tensor expressions."""
