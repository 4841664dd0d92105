"""Value trees as msgpack, with their tensors and arrays set aside as blobs."""
