"""The particle filters."""
