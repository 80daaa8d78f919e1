"""`fuse`: our kernels in a model that somebody else wrote. A call goes through these in turn:

fuse, subclass      wrap the model's forward
watching, graphs    decide whether a tape sees the call: eagerly, or in a compiled graph
boundaries          adapts the modules that cannot take a lazy tensor
tape/tape           puts calls off as `nodes` behind `lazy` tensors, until a value is needed,
                    or the `effects` of another call could change it
rules/              say which calls are put off
tape/pieces         cuts the nodes into fused chains of layers, and single calls
tape/launching      computes each piece
"""
