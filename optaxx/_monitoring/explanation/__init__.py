"""What each link of a chain does in one update."""
