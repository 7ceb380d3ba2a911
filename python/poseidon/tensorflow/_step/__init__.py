"""Takes the place of an optimizer's `apply`, and hands each step to the runtime."""
