"""The classes that smdebug shares among its frameworks."""
