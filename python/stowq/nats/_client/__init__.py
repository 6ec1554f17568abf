"""JetStream, as far as stowq needs it."""
