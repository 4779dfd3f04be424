"""The vocabulary of a model: the tensors with a row for each token, and the tokenizer that must agree with them."""
