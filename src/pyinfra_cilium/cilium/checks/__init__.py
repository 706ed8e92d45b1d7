"""Small pure checks of what the inventory asks for against what is there."""
