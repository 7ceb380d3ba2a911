"""One parameter's gradient: how it is taken from autograd, and how its mean gets into `.grad`."""
