"""Files and databases that a crash cannot leave half written."""
