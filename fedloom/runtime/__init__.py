"""The process that Fedloom runs in, and what is installed for it."""
