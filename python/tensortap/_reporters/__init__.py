"""Turns a run into files: the HTML report, tables, arrays and TensorBoard events."""
