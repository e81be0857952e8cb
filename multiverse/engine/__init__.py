"""Groups the specifications that share work, and runs the batches."""
