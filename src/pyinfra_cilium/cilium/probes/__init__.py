"""Measure connectivity before and after a change."""
