"""From a model's name, or its PyTorch checkpoint, to ONNX files."""
