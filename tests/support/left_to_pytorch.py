"""The operators of opinfos.py with a sample that leaves something inexact to PyTorch, and why."""

LEFT = {
    **dict.fromkeys(
        [
            "native_group_norm",
            "native_layer_norm",
            *[f"nn.functional.{kind}_norm" for kind in ("group", "layer", "rms")],
        ],
        "A negative `eps`",
    ),
    **dict.fromkeys(["nn.functional.avg_pool2d", "nn.functional.avg_pool3d"], "A negative divisor"),
    "as_strided": "The gradient of a view whose elements overlap",
    **dict.fromkeys(
        [
            "max_pool2d_with_indices_backward",
            "nn.functional.embedding_bag",
            "nn.functional.linear_cross_entropy.chunked",
            "nn.functional.linear_cross_entropy.chunked_none",
            "scatter_reduce.prod",
        ],
        "Any call",
    ),
}
