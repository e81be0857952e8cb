"""Figures from a record."""
