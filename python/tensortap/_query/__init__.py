"""Reads runs: Trial, Tensor and diff. It never imports torch."""
