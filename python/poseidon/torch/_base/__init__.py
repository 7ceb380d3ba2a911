"""PyTorch's tensors, modules and autograd, as the rest of the adapter needs them. Nothing here knows of a step."""
