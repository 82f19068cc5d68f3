"""Names the files and folders in a step."""

GRADIENTS = "gradients"
# Goes into Orbax's own metadata, so that a step that lost its manifest is still known as ours.
MARK = "jaxckpt"
# Orbax's files.
TREE_METADATA = "_METADATA"
STEP_METADATA = "_CHECKPOINT_METADATA"
COMMITTED = "commit_success.txt"
INDEX = "manifest.ocdbt"
PART = "ocdbt.process_"
DATA = "d"
ZARR_2, ZARR_3 = ".zarray", "zarr.json"
ARRAY_METADATA = "array_metadatas"
# The item that Orbax's `CheckpointManager` restores when it is given no name.
DEFAULT_ITEM = "default"
SHARDING = "_sharding"
STRINGS = "_strings.json"
AGGREGATE = "checkpoint"
