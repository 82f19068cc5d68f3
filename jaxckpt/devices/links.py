"""Tells which devices of a mesh share a host, and how fast a collective among some of them is."""

from collections.abc import Collection

from jax.sharding import Mesh

from jaxckpt.devices.rates import Hardware


def on_one_host(mesh: Mesh, names: Collection[str], *, attached: bool) -> int:
    """Counts those of the devices along the mesh axes `names` that have fast links to the first."""
    along = tuple(slice(None) if name in names else slice(1) for name in mesh.axis_names)
    devices = list(mesh.devices[along].flat)
    # JAX numbers the slices by their fast links. A host may run a process for each card.
    has_slices = devices[0].platform == "tpu" or (devices[0].platform == "gpu" and attached)
    hosts = [getattr(x, "slice_index", 0) if has_slices else x.process_index for x in devices]
    return hosts.count(hosts[0])


def collective_rate(hardware: Hardware, devices: int, near: int) -> float:
    """Returns the bytes a second that each of so many `devices` receives, with `near` in a host.

    The devices of one host pass on to each other what their network adapters bring.
    """
    return hardware.link if near == devices else min(hardware.link, near * hardware.network)
