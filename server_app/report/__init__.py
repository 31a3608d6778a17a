"""The report, built from an output folder's plain files alone."""
