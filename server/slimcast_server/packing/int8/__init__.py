"""INT8 within a budget: tensors' ranges, the choice of layers, and the weights' second rounding."""
