"""The decoder's operations besides its matmuls: Triton kernels, and their torch reference.

Shapes use B rows of S new tokens, T = B x S, capacity C, Hq query and Hkv KV heads of dimension D.
`reference` and `fused` have the same functions. Importing this package does not import Triton.
"""

__all__: list[str] = []
