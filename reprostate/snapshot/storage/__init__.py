"""Places that hold files: a directory on a disk, or at a URL."""
