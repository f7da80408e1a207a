"""Reads recorded runs. Nothing here imports torch."""
