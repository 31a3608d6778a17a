"""All that decides what leaves a site."""
