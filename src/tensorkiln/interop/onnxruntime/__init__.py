"""ONNX Runtime's Python interface. docs/onnxruntime.md lists where the two differ."""
