"""One file a command. Each takes a plan, walks the graph and records how it ended."""
