"""The names of the files and folders in a step."""

GRADIENTS = "gradients"
# Goes into Orbax's own metadata, so that a step that lost its manifest is still known as ours.
MARK = "jaxckpt"
# Orbax's files.
TREE_METADATA = "_METADATA"
STEP_METADATA = "_CHECKPOINT_METADATA"
COMMITTED = "commit_success.txt"
INDEX = "manifest.ocdbt"
PART = "ocdbt.process_"
