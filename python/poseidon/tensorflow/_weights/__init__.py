"""Gives the workers equal weights, and knows which models the workers train together."""
