# Each scheme is a recipe, whose patterns apply in order. A --recipe file has the same form, and applies after it.
#   weights:     matrix pattern -> int2, int4, int4_block16, int4_block32, int8, int16, float16 or, for the head, mixed
#   activations: region pattern -> uint8, uint16 or float16
#   widen_above_kl: an 8-bit region of a layer goes to 16 bits if its rounding alone would add more KL than this
#   headroom: the share by which the layers' 4-bit matrices may grow, where a finer format saves most KL
16a8w:
  weights: {"*": int8}
  activations: {"*": uint16}
16a4w:
  weights: {"*": int4, embedding: int8, head: int8}
  activations: {"*": uint16, cache: uint8}
  headroom: 0.0125
16a4w_block:
  weights: {"*": int4_block32, embedding: int8, head: mixed}
  activations: {"*": uint16, cache: uint8}
  headroom: 0.0125
8a8w:
  weights: {"*": int8}
  activations: {"*": uint8, residual: uint16, attention: uint16, head: uint16}
  widen_above_kl: 0.003
16a16w:
  weights: {"*": int16}
  activations: {"*": uint16}
fp16:
  weights: {"*": float16}
  activations: {"*": float16}
