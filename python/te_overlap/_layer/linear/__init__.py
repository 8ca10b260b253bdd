"""Runs the passes of TE's tensor-parallel linears in rust/linear, each in one call of the library.

| module | job |
|---|---|
| `kinds` | decides which calls are served, from TE's arguments |
| `te` | takes over TE's autograd functions for those; no other module here knows TE |
| `megatron` | finds the SwiGLU between the two linears of Megatron's MLP |
| `passes` | gives one linear's passes their tensors |
| `moves` | lets backward passes work for each other, where that is safe |
| `native` | the library's functions |

The GPU may be waiting for this code, so whatever calls have in common is worked out once.
"""
