"""The coordinator's half of each method, as Flower strategies over plain tensor functions."""
