"""Classifiers: of images, of text, or of whatever a task of the user's own reads."""
