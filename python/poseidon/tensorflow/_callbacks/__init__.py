"""The callbacks that make `model.fit` decide alike on every worker, and get through epochs of unequal data."""
