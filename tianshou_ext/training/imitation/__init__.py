"""Starting from a rule or from demonstrations."""
