"""In: a linen, NNX, Equinox or plain model. Out: its `Layout` and arrays, or a traced `Call`."""
