"""Operations: each reads facts, plans, prints what would change, and yields the change."""
