"""Sorts JAX's primitives into families, so that their names stand in one place.

Names come and go between JAX versions. Other folders therefore ask which family a node is in.
"""

import enum
import fnmatch
import functools

# JAX 0.12 holds these functions as objects, which have a derivative and expand to other operations.
_EXPANDED = "CustomRoot _RootLinearMap Frexp Ldexp SearchSorted"


@enum.unique
class Op(enum.Enum):
    """A family of primitives, given as globs of their names. A primitive may be in several."""

    # These hold programs.
    CALL = "jit closed_call core_call eval_jaxpr"
    CHECKPOINT = "remat2"
    SCAN = "scan"
    COND = "cond"
    WHILE = "while"
    EXPANDED = _EXPANDED
    CUSTOM_DERIVATIVE = f"custom_jvp_call custom_vjp_call {_EXPANDED}"
    CUSTOM_JVP = f"custom_jvp_call {_EXPANDED}"
    LINEAR_SOLVE = "custom_linear_solve"
    KERNEL = "pallas_call"
    OUR_PASS = "jaxckpt_pass"  # See `ir/opaque`.
    OUR_KERNEL = "jaxckpt_kernel"

    # These are single operations.
    ADD = "add add_any"
    AND = "and"
    BARRIER = "optimization_barrier"
    BROADCAST = "broadcast_in_dim"
    CALLBACK = "pure_callback"
    CAST = "convert_element_type"
    CHECK = "check"
    CONSTRAINT = "sharding_constraint"
    CUDNN = "dot_product_attention_*"
    CONVOLUTION = "conv_general_dilated"
    DIV = "div"
    EXP = "exp"
    GATHER = "gather"
    MAX = "max"
    MUL = "mul"
    NAME = "name"
    PART = "dynamic_slice"
    PASTE = "dynamic_update_slice"
    RAGGED_DOT = "ragged_dot_general"
    RANDOM_BITS = "random_bits"
    SCATTER_ADD = "scatter-add"
    SELECT = "select_n"
    SPARSE = "jaxckpt_sparse"  # See `ir/axes/sparse`.
    STOP_GRADIENT = "stop_gradient"
    SUB = "sub"
    SUM = "reduce_sum"
    TANH = "tanh"
    THREEFRY = "threefry2x32"
    TRANSFER = "device_put"
    TRANSPOSE = "transpose"

    # Equinox uses these for solvers under `vmap`. The first are reductions over the mapped axis
    # that only say how long a loop runs or whether to raise, so they change no example's result.
    UNMAPPED = "unvmap_any unvmap_all unvmap_max"
    VMAPPED = "vprim"

    # These are grouped by what they do to numbers.
    MATMUL = "dot_general conv_general_dilated ragged_dot_general"
    ARITHMETIC = "add add_any sub mul div"
    BOUNDED = "tanh logistic erf erfc"  # Whatever goes in, the result is small.
    POWER = "integer_pow square"
    COMPARISON = "eq ne lt le gt ge is_finite"
    ZERO_AT_ZERO = "abs square sqrt tanh"
    MARK = "stop_gradient reduce_precision"  # These cost nothing, yet change a result.
    PERIODIC = "sin cos tan"
    REDUCTION = "reduce*"
    RANDOM = "random_*"
    # These work on each element alone, and are in none of VIEW, CHEAP and COSTLY below.
    POINTWISE = """igamma* bessel* polygamma regularized* zeta nextafter population_count clz
        threefry2x32 random_seed random_clone layout_constraint select_if_vmap nonbatchable
        nondifferentiable_backward polynomial"""
    # These move or choose elements, and so round nothing.
    SELECTION = """broadcast_in_dim concatenate copy dynamic_slice dynamic_update_slice gather name
        pad reshape reshard rev select_n sharding_constraint slice split squeeze stack stop_gradient
        tile transpose unstack abs clamp max min neg reduce_window_max reduce_window_min"""

    # These are grouped by how XLA fuses them, and by what they cost.
    VIEW = """name stop_gradient copy copy_p reshape squeeze expand_dims sharding_constraint reshard
        pvary random_wrap random_unwrap reduce_precision"""
    CHEAP = """add add_any sub mul neg abs sign max min clamp and or xor not eq ne lt le gt ge
        select_n convert_element_type bitcast_convert_type integer_pow square floor ceil round
        is_finite shift_left shift_right_logical shift_right_arithmetic real imag complex conj
        one_minus_square"""
    MOVE = """broadcast_in_dim iota transpose slice dynamic_slice pad concatenate rev split gather
        stack unstack tile"""
    COSTLY = """exp exp2 expm1 log log1p tanh logistic div rem pow sqrt rsqrt cbrt sin cos tan asin
        acos atan atan2 sinh cosh asinh acosh atanh erf erfc erf_inv lgamma digamma"""
    CHEAP_ON_A_GPU = "exp exp2 div sqrt rsqrt"
    FUSES_OPERANDS = """reduce_sum reduce_max reduce_min reduce_prod reduce_and reduce_or argmax
        argmin dynamic_update_slice"""
    LIBRARY = "dot_general conv_general* ragged_dot* sort top_k fft ffi* pure_* threefry*"
    # These cost about as much as a pass over their operands.
    ONE_PASS = """scatter* cum* reduce* select_and_* random_* threefry* rng_* sort top_k fft
        approx_top_k igamma* bessel* polygamma regularized* zeta nextafter population_count clz
        device_put layout_constraint empty* debug_* psum* pmax pmin ppermute pbroadcast all_*
        axis_index platform_index new_ref get swap addupdate freeze unvmap* nonbatchable nondiff*
        jaxckpt_sparse"""


@functools.cache
def families(name: str) -> frozenset[Op]:
    """Returns all the families that the primitive with this name is in."""
    return frozenset(
        op for op in Op if any(fnmatch.fnmatchcase(name, glob) for glob in op.value.split())
    )
