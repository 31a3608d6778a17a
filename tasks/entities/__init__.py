"""Finding entities in text: the task token-classification."""
