"""TensorRT engines, for both of its runtimes: their options, their limits and their cache."""
