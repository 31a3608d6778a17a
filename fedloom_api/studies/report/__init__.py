"""The report of a study or a verdict, built from the parts of a job's report."""
