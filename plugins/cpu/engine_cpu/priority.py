"""The attention backends, best first. The platform lists them, and the device tries them."""

ATTENTION = ("cpu", "reference")
