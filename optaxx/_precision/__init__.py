"""Half precision: loss scaling, skipped steps and master weights."""
