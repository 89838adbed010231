"""FP16 graphs: making one that does not overflow, and running one on a CPU as a GPU would."""
