"""TensorFlow's variables and graphs, and the workers' meetings, as the rest of the adapter needs them."""
