"""Differential privacy at the site: the mechanisms and their randomness."""
