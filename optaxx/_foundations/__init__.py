"""Only the name under which pickles find the state classes. No code belongs here."""
