"""Runs the passes of TE's tensor-parallel linears in rust/linear, each in one call of the library.

| module | job |
|---|---|
| `te` | takes over TE's autograd functions for the calls that are served; holds all use of TE |
| `node` | the autograd function that runs a module's passes |
| `passes` | gives one linear's passes their tensors |
| `moves` | lets backward passes work for each other, where that is safe |
| `native` | the library's functions |
"""
