"""`kiln.quantize`: from a float ONNX model to a quantised one that any engine runs."""
