"""What is allowed, the monitor, LL and the C export."""
