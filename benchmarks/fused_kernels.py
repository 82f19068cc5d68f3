"""Recognises cuDNN's and Tokamax's attention in HLO, and counts the FLOPs that each call does.

One rule serves both: a kernel does a fixed number of matmuls, each at 2 FLOPs for every feature of
every (query, key) pair that it visits. Pairs are counted one by one, not in whole blocks, and
padded rows count at full length.

| kernel | matmuls | skips pairs by |
| --- | --- | --- |
| cuDNN, forward and backward | 2 and 5 | causality, the window and lengths |
| Tokamax for Hopper, forward | 2 | causality and each query's range of keys |
| its backward kernels, dq and dkv | 3 and 4 | the causal flag alone |
"""

import math

from benchmarks.hlo_work import Kernel
from benchmarks.masking import Masking, causal_pairs
from jaxckpt.devices.hlo_text import Instruction


def kernel_of(op: Instruction, masking: Masking, length: int) -> Kernel | None:
    """Describes a custom call in a step on rows of `length` tokens, if it is fused attention."""
    is_cudnn = op.target.startswith("__cudnn$fmha")
    shapes = [operand.results[0].shape for operand in op.operands[:2]]
    is_tokamax = op.target.startswith("mosaic_gpu") and all(len(shape) > 2 for shape in shapes)
    if not (is_cudnn or is_tokamax):
        return None
    (*rows, queries, heads, depth), (*_, keys, _, _) = shapes
    # A query in a chunk of the row sees as many keys as the row's queries do on average.
    visible = masking.visible_pairs(queries)
    if queries != keys:
        visible = min(masking.visible_pairs(length) * queries // length, queries * keys)

    if is_cudnn:
        name, part = "cuDNN", "backward" if op.target.endswith("Backward") else "forward"
        matmuls = 5 if part == "backward" else 2
        if int(op.find(r'"max_seg_per_batch":\s*(\d+)') or 1) > 1:  # It has the documents' offsets.
            pairs = visible
        else:
            is_causal = "CAUSAL" in op.find(r'"mask_type":\s*"(\w+)"')
            window = int(op.find(r'"sliding_window_length":\s*(\d+)') or 0)
            pairs = _pairs(queries, keys, is_causal, window)
    elif _is_forward(op):
        name, part, matmuls, pairs = "Tokamax", "forward", 2, visible
    else:
        is_dkv = len(op.results) == 2 and op.results[1].shape == op.operands[2].results[0].shape
        name, matmuls = ("Tokamax dkv", 4) if is_dkv else ("Tokamax dq", 3)
        # Tokamax writes a call's arguments into its metadata. Where that is lost, go by the
        # shapes: chunks of a window have more keys than queries, and no causal flag.
        flag = op.find(r'causal_mask\\":(\{|null)')
        part, pairs = "backward", _pairs(queries, keys, flag == "{" if flag else queries == keys)
    return Kernel(name, part, 2 * matmuls * math.prod(rows) * heads * depth * pairs)


def _is_forward(op: Instruction) -> bool:
    """Tells Tokamax's kernels apart: only the backward ones take the output's cotangent."""
    shapes = [operand.results[0].shape for operand in op.operands]
    return len(shapes) < 7 or shapes[3][:-1] != shapes[0][:-1]


def _pairs(queries: int, keys: int, is_causal: bool, window: int = 0) -> int:
    if not is_causal:
        return queries * keys
    return causal_pairs(queries, min(window or keys, keys))
