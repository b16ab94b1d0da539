"""What each command does with its checked settings."""
