"""The transformations that go into a chain, and schedules: one idea a file."""
