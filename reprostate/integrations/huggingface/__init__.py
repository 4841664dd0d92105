"""The parts of `integrations.accelerate` and `integrations.transformers`. Nothing here is public."""
