"""Commands that run on an inventory host."""
