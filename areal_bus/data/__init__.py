"""Reading users' data into tasks."""
