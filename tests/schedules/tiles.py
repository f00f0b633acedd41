"""AMX's tile registers in NumPy, with the rules whose breach would be a fault on the chip."""

import collections
import ctypes
import struct
import threading

import ml_dtypes
import numpy as np


class Tiles:
    """One thread's registers. Each public method stands in for the intrinsic of its name."""

    _tiles = None

    def ldtilecfg(self, address: int) -> None:
        config = ctypes.string_at(address, 64)
        palette, first_row, reserved = config[0], config[1], config[2:16]
        widths, heights = struct.unpack("<16H", config[16:48]), config[48:]
        assert palette == 1 and not first_row and not any(reserved)
        assert not any(widths[8:]) and not any(heights[8:])
        assert max(widths) <= 64 and max(heights) <= 16
        self._tiles = [np.zeros(shape, np.uint8) for shape in zip(heights[:8], widths[:8])]

    def tilerelease(self) -> None:
        self._tiles = None

    def tilezero(self, tile: int) -> None:
        self._tiles[tile][:] = 0

    def tileloadd64(self, tile: int, address: int, stride: int) -> None:
        for i, row in enumerate(self._tiles[tile]):
            ctypes.memmove(row.ctypes.data, address + i * stride, row.size)

    def tilestored64(self, tile: int, address: int, stride: int) -> None:
        for i, row in enumerate(self._tiles[tile]):
            ctypes.memmove(address + i * stride, row.ctypes.data, row.size)

    def tdpbusd(self, c: int, a: int, b: int) -> None:
        self._product((c, a, b), np.int32, np.uint8, np.int8)

    def tdpbf16ps(self, c: int, a: int, b: int) -> None:
        self._product((c, a, b), np.float32, ml_dtypes.bfloat16, ml_dtypes.bfloat16)

    def _product(self, tiles, *types) -> None:
        assert len(set(tiles)) == 3
        c, a, b = (self._tiles[tile].view(dtype) for tile, dtype in zip(tiles, types))
        words = a.reshape(len(c), len(b), -1), b.reshape(len(b), c.shape[1], -1)
        c += np.einsum("mkw,knw->mn", *(x.astype(c.dtype) for x in words))


class Emulator:
    """Turns calls of the intrinsics into calls of `Tiles`, and collects what they object to."""

    def __init__(self) -> None:
        self.faults: list[str] = []
        self.calls: set[str] = set()
        # A `threading.local` would not do: on a native thread, it lasts for one callback.
        self._tiles, self._callbacks = collections.defaultdict(Tiles), {}

    def call(self, intrinsic: str, *arguments: str) -> str:
        """The LLVM instruction to put in the place of the intrinsic's."""
        if intrinsic not in self._callbacks:
            types = (ctypes.c_int8 if x.startswith("i8") else ctypes.c_int64 for x in arguments)

            def run(*values: int) -> None:
                self.calls.add(intrinsic)
                try:
                    getattr(self._tiles[threading.get_ident()], intrinsic)(*values)
                except Exception as error:
                    self.faults.append(f"{intrinsic}{values}: {error!r}")

            self._callbacks[intrinsic] = ctypes.CFUNCTYPE(None, *types)(run)
        address = ctypes.cast(self._callbacks[intrinsic], ctypes.c_void_p).value
        signed = (x.replace("i8 ", "i8 signext ") for x in arguments)
        return f"call void inttoptr (i64 {address} to ptr)({', '.join(signed)})"
