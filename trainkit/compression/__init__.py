"""The quantised all-reduce."""
