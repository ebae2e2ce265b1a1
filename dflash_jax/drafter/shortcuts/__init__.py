"""Three ways in which the model saves work, one in each file. None changes its result."""
