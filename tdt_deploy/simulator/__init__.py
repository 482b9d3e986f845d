"""Simulated eyes, as an event camera sees them."""
