"""Plans for attention."""
