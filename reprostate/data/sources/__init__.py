"""Where batches come from, and their place in a pass: the built-in order, a sampler, an iterable dataset."""
