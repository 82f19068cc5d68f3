"""Says which attention runs on no fused kernel, why, and what that is likely to cost."""

from collections.abc import Iterator

from jaxckpt.cost.operations import measure
from jaxckpt.devices.rates import Hardware
from jaxckpt.planning.offers import site_seconds
from jaxckpt.planning.tiled import path_of_site
from jaxckpt.recompute.report import folded
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.fused.checks import fallbacks
from jaxckpt.rewrites.tiling.sites import TileableRegion, TileChoice
from jaxckpt.sizes import format_size
from jaxckpt.training.traces import Traces

# A good kernel's time for both passes, in units of the forward matmuls at their full rate.
_FUSED_PASSES = 3.5 / 0.6
# Attention that would gain less than this factor is not worth a note.
_NOTABLE = 1.2


def notes(traces: Traces, rows: int) -> list[str]:
    """Returns one note for each kind of attention in microbatches of `rows` that needs one."""
    if not traces.vendors.kernels:
        return []
    choices = {choice.site: choice for choice in traces.tilings.get(rows, ())}
    places: dict[str, list[str]] = {}
    for i, site in enumerate(traces.sites(rows)):
        for text in _about(traces, rows, site, choices.get(i)):
            places.setdefault(text, []).append(path_of_site(site))
    return [f"Attention in {folded([*dict.fromkeys(paths)])} {x}" for x, paths in places.items()]


def _about(
    traces: Traces, rows: int, site: TileableRegion, choice: TileChoice | None
) -> Iterator[str]:
    kernels, hardware = traces.vendors.kernels, traces.spec.placement.hardware
    for _, way, standard in site.kernel_ways:
        if choice and choice.form == way.form:
            if cases := fallbacks(standard, kernels[way.form]):
                yield f"checks each batch, and runs in slower blocks if {', or if '.join(cases)}."
            return
    if not (site.unfused or site.kernel_ways):
        return
    factor = site_seconds(site, choice, hardware) / _at_best(site, hardware)
    if factor < _NOTABLE:
        return
    cost = f"It may take about {factor:.{0 if factor > 3 else 1}f} times as long as on one."
    if site.unfused:
        yield f"runs on no fused kernel, as {site.unfused}. {cost}"
    elif not traces.has_kernel(site):
        yield f"runs on no fused kernel. {' '.join(traces.objections(site))} {cost}"
    elif choice:
        working = [
            (way, x) for _, way, x in site.kernel_ways if not traces.objections(site, way.form)
        ]
        needs = min(kernels[way.form].square_bytes(x.problem) for way, x in working)
        reason = "the budget has no room for its workspace"
        if needs:
            reason = f"that needs {format_size(needs)} for a dense mask or bias"
        with traces.context(rows):
            tried = (TileChoice(choice.site, way.form, way.dim, ()) for way, _ in working)
            if not any(map(traces.sites(rows).works, tried)):
                reason = "JAX refuses its arrays' types or shardings there"
        yield f"runs on no fused kernel, as {reason}. {' '.join([*traces.objections(site), cost])}"


def _at_best(site: TileableRegion, hardware: Hardware) -> float:
    """Estimates the time of a kernel that could run the site, and would skip what blocks skip."""
    program = site.region.excerpt().program
    sources = (way.source for way in site.ways)
    share = next((x.visibility.share for x in sources if isinstance(x, Attention)), 1.0)
    seconds = share * measure(program, hardware, program.inputs)[1] / hardware.half_flops
    return (
        _FUSED_PASSES if site.needs_grad else _FUSED_PASSES / 3.5
    ) * seconds + 8 * hardware.launch
