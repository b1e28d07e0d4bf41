"""What the controller does with each event, and the ledger that it keeps."""
