"""What a `Run` is given: its options, the config, and the rules for keeping snapshots and stopping."""
