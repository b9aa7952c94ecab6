"""Other systems' interfaces: ONNX Runtime's, PyTorch's, and the C extension ABI."""
