"""What rules, fusions and lowering all ask of a graph: operands, linear layers, algebra and masks."""
