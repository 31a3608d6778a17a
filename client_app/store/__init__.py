"""What a site keeps: its state, its replies and its privacy ledger."""
