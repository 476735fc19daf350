"""The eager engine: a forward under autograd, and its backward split into I and W."""
