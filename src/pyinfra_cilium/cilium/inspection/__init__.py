"""Pure functions that derive facts from `Observed`."""
