"""The supervisors behind `fedloom coordinator` and `fedloom site`."""
