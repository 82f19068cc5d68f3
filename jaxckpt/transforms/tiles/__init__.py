"""The transform that runs large regions of a loss in tiles, with its offers and its report."""
