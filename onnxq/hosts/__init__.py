"""What other libraries need to run a model on our kernels. Each is loaded only when used."""
