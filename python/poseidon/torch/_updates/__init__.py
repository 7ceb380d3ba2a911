"""Strong compression: each worker keeps its own gradients, and the workers exchange what their optimizers did."""
