"""The ONNX back end: a `Program` becomes standard ONNX files."""
