"""`make_train_step`: writes a training step from a loss and an optimizer, and has it planned."""
