"""TensorRT 8.5 to 11 through its own Python package. Only `memory` calls CUDA itself."""
