"""What the dialects share on the wire: JSON, its parsing into bodies, and common fields."""
