"""Callbacks for trainers and other frameworks. Each module needs only its own library."""
