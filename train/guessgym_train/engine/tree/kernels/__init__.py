"""What is tuned to a processor."""
