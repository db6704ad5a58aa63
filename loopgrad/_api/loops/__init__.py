"""The four loops."""
