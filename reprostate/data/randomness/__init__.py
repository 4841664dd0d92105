"""Find the random generators that the user's code can reach, and seed them for each batch."""
