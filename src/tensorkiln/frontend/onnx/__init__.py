"""The ONNX front end: from a file to a Graph."""
