"""The oracle of graphs: the standard ops by the ONNX spec, one node after another."""
