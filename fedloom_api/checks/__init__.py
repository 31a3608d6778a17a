"""Looking at a job or a site before anything runs."""
