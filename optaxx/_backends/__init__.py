"""What each compiler and each kind of mesh needs."""
