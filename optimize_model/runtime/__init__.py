"""Sessions, and the process that holds ONNX Runtime."""
