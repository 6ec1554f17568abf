"""Where a bus keeps its settings and its groups' members: in a directory, or in memory."""
