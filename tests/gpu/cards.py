"""The limits of some graphics cards, and a device that imitates them so that the host code plans for them."""

from typing import NamedTuple

from veles_lite.backends import OpenCLDevice


class Card(NamedTuple):
    #: How many work-groups the card runs side by side.
    compute_units: int
    argument_bytes: int
    group_size: int
    local_bytes: int
    alignment: int
    has_float64: bool


#: An H100, an Arc A770, a Radeon RX 6800 and an M1 Max. Where a vendor's drivers differ, the tighter limit.
CARDS = {
    "nvidia": Card(132, 4352, 1024, 48 << 10, 512, has_float64=True),
    "intel": Card(32, 2048, 256, 64 << 10, 128, has_float64=False),
    "amd": Card(30, 1024, 256, 32 << 10, 256, has_float64=True),
    "apple": Card(32, 4096, 256, 32 << 10, 4096, has_float64=False),
}


def device_like(card, **options):
    """Return this machine's device in the gpu profile, reporting the limits of `card`."""
    device = OpenCLDevice(profile="gpu", cores=card.compute_units, **options)
    device.group_slots, device.argument_bytes = card.compute_units, card.argument_bytes
    device.max_group_size = min(card.group_size, device.max_group_size)
    device.alignment = max(card.alignment, device.alignment)
    device.has_float64 &= card.has_float64
    device.works_in_place = False
    return device
