"""Runs Flower's simulation engine in a child process that can be watched and always ended."""
