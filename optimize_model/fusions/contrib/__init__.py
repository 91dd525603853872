"""Fusions into ONNX Runtime's own operators, those of the domain `com.microsoft`."""
