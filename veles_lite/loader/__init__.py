"""Data sources and the preprocessing pipeline."""
