import ckport
from ckport import Pattern, Tensor


def clip(bound: float, *patterns: Pattern) -> ckport.Transform:
    """Keep the tensors that match within ±BOUND.

    Example: -t 'clip 0.1 **/kernel'
    """

    def clipped(tensor: Tensor) -> Tensor:
        return Tensor.from_function(lambda block: block.clip(-bound, bound), tensor, elementwise=True)

    return lambda ckpt: ckpt.map_tensors(clipped, ckpt.match(*patterns))


@ckport.hookimpl
def ckport_register(registry: ckport.Registry) -> None:
    registry.add_transform("clip", clip, summary="bound the values of tensors")
