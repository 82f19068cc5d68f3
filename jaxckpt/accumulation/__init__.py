"""In: gradients, or a loss and a batch to cut. Out: their combination, the full batch's result."""
