"""The steps that the engine runs, and their rollback actions."""
