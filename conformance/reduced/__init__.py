"""Reduced builds of ONNX Runtime, and the `required_operators_and_types.config` that they are made from."""
