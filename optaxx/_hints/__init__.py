"""What a wrapper tells the rules inside it, to save work. No result depends on a hint."""
