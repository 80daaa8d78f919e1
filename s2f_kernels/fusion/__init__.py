"""Swapping the fused kernels into a model that somebody else wrote.

A call goes through these, in this order:

    in_place            `fuse` wraps the model's forward. `pixels` normalises uint8 views
    watching, graphs    decide whether a tape sees the call: eagerly, or in a compiled graph
    tape                puts calls off as `nodes` behind `lazy` tensors, until a value is needed
    rules               says what is put off: `layers` and `lfa`, helped by `planes` and `bank`
    runs                cuts the nodes into steps
    kernels             runs each step

`effects` tells the tape what other calls may change, and `boundaries` and `synchronised` adapt the
modules that cannot take a lazy tensor.
"""
