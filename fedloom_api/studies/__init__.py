"""Studies, which compare methods on equal terms, and verdicts on who is better off."""
