"""Loading: from a snapshot to value trees and live tensors."""
