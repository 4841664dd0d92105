"""The objects that a sampler or dataset is made of, and what they remember."""
