"""The layers, apart from their binding to NNX or Linen. Nothing here imports Flax.

`options` declares each layer's arguments as a dataclass, which its NNX class and its Linen class
both inherit. The rest are functions, which read those options from the layer that they are given.
In a layer's folder, `forward` checks the options, describes the sublayers and computes;
`checkpoint` reads and writes PyTorch's states; and `upgrade` replaces a plain Flax layer.
`sublayers` describes the Flax layers inside ours, and `half` computes them in half precision.
"""
