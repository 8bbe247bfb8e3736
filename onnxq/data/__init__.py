"""What models are fed: text, arrays, the tokenizer, and the files beside a model."""
