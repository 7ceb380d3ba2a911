"""TensorFlow's variables and graphs, and the workers' roll calls, as the rest of the adapter needs them."""
