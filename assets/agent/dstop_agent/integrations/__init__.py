"""Features of torch that need handling of their own."""
