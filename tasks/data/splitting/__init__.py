"""Assigns rows to training, validation and test, and to simulated sites."""
