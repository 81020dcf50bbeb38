"""What several formats share. None of it is a format, and it imports none."""
