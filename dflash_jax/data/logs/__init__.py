"""Request logs: their envelopes, the values inside them, and rows that need each other."""
