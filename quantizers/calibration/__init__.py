"""What calibration runs the model on, and the ranges and continuations that it records."""
