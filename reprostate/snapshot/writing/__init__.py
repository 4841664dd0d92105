"""Dumping: from value trees to a committed snapshot."""
