"""What the controller decides: plain logic, given its clock and storage."""
