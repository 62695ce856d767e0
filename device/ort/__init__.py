"""ONNX Runtime's environment and sessions."""
