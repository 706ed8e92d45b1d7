"""Jinja manifests and unit files."""
