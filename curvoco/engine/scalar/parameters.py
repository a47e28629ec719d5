"""The parameters that the rule of each primitive implements, or that cannot change its result.

A new release of JAX may add a parameter that changes a result, so any other is `Unsupported`.
"""

from typing import Any

from curvoco.engine.scalar.graph import Unsupported

_SHARDING = frozenset(["out_sharding", "sharding"])  # a trajectory is always on one device

# Names of primitives, and the parameters of each of them. Other primitives take none.
_GROUPS = {
    "argmax argmin": "axes index_dtype",
    "bitcast_convert_type": "new_dtype",
    "broadcast_in_dim": "broadcast_dimensions shape",
    "cbrt cos erfc exp exp2 expm1 log log1p log2 logistic rsqrt sin sqrt tan tanh": "accuracy",
    "concatenate": "dimension",
    "cond": "branches branches_platforms",
    "convert_element_type": "new_dtype weak_type",
    "cumlogsumexp cummax cummin cumprod cumsum": "axis reverse",
    "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_linear_solve": "const_lengths jaxprs",
    "custom_vjp_call": "bwd call_jaxpr fwd_jaxpr_thunk num_consts out_trees symbolic_zeros",
    "custom_vmap_call": "call in_tree out_tree rule",
    "device_put": "copy_semantics devices srcs",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "dynamic_slice": "slice_sizes",
    "empty": "dtype shape",
    "eval_jaxpr": "call_jaxpr",
    "gather": "dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices",
    "integer_pow": "y",
    "iota": "dimension dtype shape",
    "iota_2x32_shape random_split raw_bits": "shape",
    "jit": """
        compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline jaxpr
        keep_unused name out_layouts out_shardings
    """,
    "lu_pivots_to_permutation": "permutation_size",
    "mul": "out_dtype",
    "name": "name",
    "pad": "padding_config",
    "platform_index": "platforms",
    "pmax": "axes axis_index_groups",
    "polynomial": "unroll",
    "random_bits": "bit_width num_streams shape",
    "random_gamma": "log_space",
    "random_poisson": "dtype",
    "random_seed random_wrap": "impl",
    "reduce": "computation dimensions jaxpr",
    "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor": "axes",
    "reduce_precision": "exponent_bits mantissa_bits",
    "remat2": "differentiated jaxpr policy prevent_cse",
    "remat_opt": "fun_jaxpr_thunk fwd_jaxpr num_consts num_res",
    "reshape": "dimensions new_sizes",
    "rev squeeze": "dimensions",
    "round": "rounding_method",
    "scan": "ft_in ft_out jaxpr length reverse unroll",
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub": """
        dimension_numbers indices_are_sorted mode unique_indices update_consts update_jaxpr
    """,
    "slice": "limit_indices start_indices strides",
    "sort": "dimension is_stable num_keys",
    "split": "axis sizes",
    "stack unstack": "axis",
    "tile": "reps",
    "top_k": "axis is_stable k",
    "transpose": "permutation",
    "triangular_solve": "conjugate_a left_side lower transpose_a unit_diagonal",
    "while": "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
}
PARAMETERS = {
    primitive: frozenset(parameters.split())
    for primitives, parameters in _GROUPS.items()
    for primitive in primitives.split()
}


def check_parameters(equation: Any) -> None:
    name = equation.primitive.name
    if unknown := equation.params.keys() - PARAMETERS.get(name, ()) - _SHARDING:
        raise Unsupported(f"its rule for {name} does not know the parameter {min(unknown)}")
