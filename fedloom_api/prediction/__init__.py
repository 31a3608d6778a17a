"""Finding a trained predictor, and asking it."""
