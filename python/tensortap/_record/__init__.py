"""Puts hooks on PyTorch models. torch is imported only when the first Hook is made."""
