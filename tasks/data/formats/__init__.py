"""From a file to its records, each with the place that it came from."""
