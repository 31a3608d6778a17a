"""Where a site's rows and model come from: its own files, or a simulation's."""
