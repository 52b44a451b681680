"""A compact set of object addresses."""

from collections import defaultdict


class AddressSet(defaultdict[int, bytearray]):
    """For each 1 MiB of address space, one bit for every 32 bytes: no two objects that have referents are closer."""

    def __init__(self) -> None:
        super().__init__(lambda: bytearray(4096))

    def add(self, address: int) -> bool:
        """Add `address`, and return True if it was absent."""
        bitmap, offset, bit = self[address >> 20], address >> 8 & 4095, 1 << (address >> 5 & 7)
        if bitmap[offset] & bit:
            return False
        bitmap[offset] |= bit
        return True

    def has(self, address: int) -> bool:
        return bool(self[address >> 20][address >> 8 & 4095] >> (address >> 5 & 7) & 1)
