"""`lazy`, under which idle rows stand still."""
