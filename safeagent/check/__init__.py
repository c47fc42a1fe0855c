"""The small independent checker."""
