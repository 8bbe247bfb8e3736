"""What a piece of graph means: norms, activation functions, attention and experts."""
