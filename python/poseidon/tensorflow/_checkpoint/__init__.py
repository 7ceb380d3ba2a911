"""Saves the state of `model.fit`, and resumes it."""
