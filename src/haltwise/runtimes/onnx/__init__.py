"""One ONNX file that holds the stages, heads and policy, and skips the work of rows that have left."""
