"""Working on in a forked child, such as a `multiprocessing.Pool`'s or a web server's."""

import functools
import os

import torch


@functools.cache
def protect_forked_children() -> None:
    """Gives torch one thread in the children of this process, as DataLoader does for its own.

    Call it before work that starts torch's OpenMP threads. A fork does not copy them, and the child
    would wait for them for ever.
    """
    os.register_at_fork(after_in_child=functools.partial(torch.set_num_threads, 1))
