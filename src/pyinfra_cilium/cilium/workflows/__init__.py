"""One workflow for each deploy and operation."""
