"""Groups of tensors."""

from tensortap.smdebug.core.collection import Collection, CollectionKeys

__all__ = ["Collection", "CollectionKeys"]
