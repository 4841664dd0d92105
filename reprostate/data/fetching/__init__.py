"""Turn indices into a batch on the right device, in this process or in workers."""
