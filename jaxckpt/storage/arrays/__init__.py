"""In: a step and its entries. Out: arrays read or written through TensorStore, block by block."""
