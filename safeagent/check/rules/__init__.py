"""One function for each theorem, which turns a task into obligations."""
