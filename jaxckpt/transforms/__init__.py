"""The savings that the planner weighs, one transform to a module.

To add one, subclass `Decision` and list it below. `docs/architecture.md` has an example.
"""

from jaxckpt.problem.plan import Decision
from jaxckpt.transforms.batch import Batch
from jaxckpt.transforms.halos import HaloTiles
from jaxckpt.transforms.offload import Offload
from jaxckpt.transforms.remat import Remat
from jaxckpt.transforms.scan_inputs import ScanInputs
from jaxckpt.transforms.sharding import Sharding
from jaxckpt.transforms.tiles.transform import Tiles
from jaxckpt.transforms.update import FusedUpdate
from jaxckpt.transforms.widening import LateWidening

# The order is fixed, from the outside of the step inward, since each decision is made for the
# program that those before it leave. `Batch` comes first. Each combination of the offers between it
# and `Remat` needs a trace and a solve of its own, so the search estimates it only if it could win.
# From `Remat` on, every offer is estimated.
TRANSFORMS: list[type[Decision]] = [
    Batch,
    FusedUpdate,
    ScanInputs,
    HaloTiles,
    Tiles,
    LateWidening,
    Sharding,
    Remat,
    Offload,
]
