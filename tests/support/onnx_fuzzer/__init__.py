"""Random ONNX graphs, and onnx.reference as their oracle."""
