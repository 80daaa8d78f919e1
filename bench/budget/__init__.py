"""What a call of the model costs a GPU, found without one: python -m bench.budget."""
