"""Links of a chain, and schedules: one idea a file."""
