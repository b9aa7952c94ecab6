"""AKG's composite JSON: the fused kernels that MindSpore emits."""
