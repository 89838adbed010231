"""How much each part of a layer's output matters to the model's, by back-propagation in numpy."""
