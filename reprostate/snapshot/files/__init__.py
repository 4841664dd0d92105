"""The stored format: data files, the manifest, their encryption, and the protocol that commits them."""
