"""Follows forward, backward and the optimizers of the wrapped models, and hands each step to the runtime."""
