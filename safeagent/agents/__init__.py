"""Search and learning, as compiled state machines."""
