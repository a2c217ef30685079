"""Refusing a chain or a train step that would be silently wrong."""
