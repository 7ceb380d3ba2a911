"""Saves and resumes a training loop."""
