"""Models, data, partitions, losses and scores. Nothing here knows which method is running."""
