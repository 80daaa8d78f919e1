"""Several draws of patches from one image."""

from torch import Tensor

from s2f_kernels import sample_origins, smash
from s2f_kernels.nn import Smash
from s2fnet.data.loading.batch import Transform


class Draws:
    """One image in, [draws,2,C,S,S] out. With a seed, the first draw is what `single` gives."""

    def __init__(self, single: Transform, draws: int) -> None:
        if type(single) is not Smash:
            raise ValueError(f"draws must be 1 for a {type(single).__name__}, got {draws}")
        self.single, self.draws = single, draws

    def __call__(self, pixels: Tensor) -> Tensor:
        one, (_, height, width) = self.single, pixels.shape
        origins = sample_origins(height, width, self.draws * one.count, one.patch, one.seed)
        copies = pixels.expand(self.draws, -1, -1, -1)
        shares = origins.view(self.draws, one.count, 2)
        return smash(copies, shares, one.patch, one.grid, one.rich_descending)


def repeated(single: Transform, draws: int) -> Transform:
    """The views of one draw have no axis for the draws."""
    return single if draws == 1 else Draws(single, draws)
