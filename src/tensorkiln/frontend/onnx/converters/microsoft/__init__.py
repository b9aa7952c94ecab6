"""ONNX Runtime's own operators, which its optimisers write in the com.microsoft domain."""
