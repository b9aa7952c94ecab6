"""The Stages level: tensor expressions are simplified, fused, laid out and cut into kernels."""
