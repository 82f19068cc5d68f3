"""Says which attention runs on no fused kernel, why, and what that is likely to cost."""

from jaxckpt.recompute.report import folded
from jaxckpt.rewrites.tiling.attention import Attention
from jaxckpt.rewrites.tiling.fused.checks import fallbacks
from jaxckpt.rewrites.tiling.sites import TileableRegion, TileChoice, Tiling
from jaxckpt.sizes import format_size
from jaxckpt.transforms.tiles import estimates
from jaxckpt.transforms.tiles.described import module_path
from jaxckpt.transforms.tiles.offers import TileOffers

# A good kernel runs its matmuls at this share of their full rate, and both of its passes hold so
# many times the forward pass's FLOPs.
_EFFICIENCY, _BOTH_PASSES = 0.6, 3.5
# Attention that would gain less than this factor is not worth a note.
_NOTABLE = 1.2


def unfused_notes(offers: TileOffers, tiling: Tiling) -> list[str]:
    """Returns one note for each kind of attention that needs one under `tiling`."""
    choices = {choice.site: choice for choice in tiling}
    places: dict[str, list[str]] = {}
    for i, region in enumerate(offers.regions):
        if text := _about(offers, region, choices.get(i)):
            places.setdefault(text, []).append(module_path(region))
    return [f"Attention in {folded([*dict.fromkeys(paths)])} {x}" for x, paths in places.items()]


def _about(offers: TileOffers, region: TileableRegion, choice: TileChoice | None) -> str:
    """Returns the rest of a sentence that opens with the attention's place, or "" for no note."""
    kernels = offers.vendors.kernels
    for _, method, standard in region.kernel_methods:
        if choice and choice.form == method.form:
            cases = ", or if ".join(fallbacks(standard, kernels[method.form]))
            return cases and f"checks each batch, and runs in slower blocks if {cases}."
    if not (region.unfused or region.kernel_methods):
        return ""
    if (factor := _slowdown(offers, region, choice)) < _NOTABLE:
        return ""
    cost = f"It may take about {factor:.{0 if factor > 3 else 1}f} times as long as on one."
    if region.unfused:
        return f"runs on no fused kernel, as {region.unfused}. {cost}"
    details = " ".join([*offers.kernel_failures(region), cost])
    working = [
        (w, x) for _, w, x in region.kernel_methods if not offers.kernel_failures(region, w.form)
    ]
    if not working:
        return f"runs on no fused kernel. {details}"
    if not choice:
        return ""
    reason = "the budget has no room for its workspace"
    if not any(
        offers.works(TileChoice(choice.site, method.form, method.dim, ())) for method, _ in working
    ):
        reason = "JAX refuses its arrays' types or shardings there"
    elif needs := min(kernels[method.form].square_bytes(x.problem) for method, x in working):
        reason = f"that needs {format_size(needs)} for a dense mask or bias"
    return f"runs on no fused kernel, as {reason}. {details}"


def _slowdown(offers: TileOffers, region: TileableRegion, choice: TileChoice | None) -> float:
    """Estimates the region's time over that of a kernel which would skip what blocks skip."""
    hardware = offers.hardware
    forward, flops = estimates.forward_cost(region, hardware)
    seconds = estimates.whole_seconds(region, forward)
    if choice:
        method = region.method(choice.form, choice.dim)
        seconds = estimates.tiled_seconds(region, method, choice.sizes, forward, hardware)
    sources = (method.source for method in region.methods)
    flops *= next((x.visibility.share for x in sources if isinstance(x, Attention)), 1.0)
    flops *= _BOTH_PASSES if region.needs_grad else 1
    return seconds / (flops / (_EFFICIENCY * hardware.half_flops) + 8 * hardware.launch)
