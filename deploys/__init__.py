"""What users run or import."""
