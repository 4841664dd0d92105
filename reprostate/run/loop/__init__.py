"""The training loop: where its items come from, a pass of its body, and what happens between two."""
