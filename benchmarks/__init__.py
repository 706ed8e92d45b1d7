"""Whole commands, timed on the lab. See README.md here."""
