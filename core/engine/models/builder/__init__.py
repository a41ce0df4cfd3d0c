"""What a model is built with: lists of the weights and the state that it will need."""
