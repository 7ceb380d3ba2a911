"""Makes losses, metrics and BatchNormalization those of the workers' combined batch."""
