"""Updates: a loss and its optimisers as one step, eager or captured."""
