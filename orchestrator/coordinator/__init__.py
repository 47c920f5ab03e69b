"""The consumer of the `control` queue: it changes the fleet state, and waits until the workers follow."""
