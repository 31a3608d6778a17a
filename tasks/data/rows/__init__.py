"""From a record, as a file holds it, to the row that a task takes."""
