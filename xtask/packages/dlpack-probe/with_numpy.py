"""The NumPy side of `cargo xtask test-dlpack`."""

import ctypes
import os
import unittest
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_size_t, c_uint64, c_void_p, py_object

import numpy as np


def declare(function, result, *arguments):
    function.restype, function.argtypes = result, arguments
    return function


ours = ctypes.CDLL(os.environ["DLPACK_PROBE"])
declare(ours.export_view, c_void_p, c_bool, c_bool, POINTER(c_size_t))
declare(ours.export_copy, c_void_p, c_bool)
declare(ours.import_tensor, c_size_t, c_void_p, c_bool)
declare(ours.negate, c_bool, c_size_t, c_size_t)
declare(ours.frees, c_uint64)
declare(ours.let_go, None)

python = ctypes.pythonapi
new_capsule = declare(python.PyCapsule_New, py_object, c_void_p, c_char_p, c_void_p)
capsule_pointer = declare(python.PyCapsule_GetPointer, c_void_p, py_object, c_char_p)
rename_capsule = declare(python.PyCapsule_SetName, ctypes.c_int, py_object, c_char_p)

# By whether the form is the legacy one. A capsule only borrows its name, so these must live on.
NAMES = {False: b"dltensor_versioned", True: b"dltensor"}
USED_NAMES = {legacy: b"used_" + name for legacy, name in NAMES.items()}
REFUSED = 1
VIEW = np.arange(24, dtype=np.float32).reshape(2, 3, 4)[:, :, 1:3].transpose(1, 0, 2)


def to_numpy(pointer, legacy):
    class Producer:
        def __dlpack__(self, **_):
            return new_capsule(pointer, NAMES[legacy], None)

        def __dlpack_device__(self):
            return 1, 0

    return np.from_dlpack(Producer())


def to_ours(array, legacy=False):
    capsule = array.__dlpack__(max_version=None if legacy else (1, 1))
    pointer = capsule_pointer(capsule, NAMES[legacy])
    rename_capsule(capsule, USED_NAMES[legacy])
    return ours.import_tensor(pointer, legacy)


class Exchange(unittest.TestCase):
    def our_view(self, shared, legacy=False):
        address = c_size_t()
        array = to_numpy(ours.export_view(shared, legacy, ctypes.byref(address)), legacy)
        self.assertEqual(array.ctypes.data, address.value + 4)
        self.assertEqual(array.strides, VIEW.strides)
        np.testing.assert_array_equal(array, VIEW, strict=True)
        return array

    def test_numpy_reads_our_memory_in_place_and_its_last_view_frees_it(self):
        for legacy in NAMES:
            before = ours.frees()
            array = self.our_view(shared=False, legacy=legacy)
            self.assertTrue(legacy or array.flags.writeable)
            row = array[1]
            del array
            self.assertEqual(ours.frees(), before)
            del row
            self.assertEqual(ours.frees(), before + 1)

    def test_shared_memory_is_freed_once_after_both_sides_let_go_in_either_order(self):
        for numpy_first in (False, True):
            before = ours.frees()
            held = [self.our_view(shared=True)]
            self.assertFalse(held[0].flags.writeable)
            first, second = (held.clear, ours.let_go) if numpy_first else (ours.let_go, held.clear)
            first()
            self.assertEqual(ours.frees(), before)
            second()
            self.assertEqual(ours.frees(), before + 1)

    def test_we_write_numpys_memory_in_place_and_keep_it_alive(self):
        for legacy in NAMES:
            base = np.arange(20.0)
            view = base.reshape(4, 5)[1:, ::2].T
            self.assertEqual(to_ours(view, legacy), view.ctypes.data)
            self.assertTrue(ours.negate(2, 1))
            self.assertEqual(list(base[base < 0]), [-14.0])
            alive = weakref.ref(base)
            del base, view
            self.assertIsNotNone(alive())
            ours.let_go()
            self.assertIsNone(alive())

    def test_every_type_and_layout_survives_the_round_trip(self):
        types = ["?", "u1", "u2", "u4", "u8", "i1", "i2", "i4", "i8", "f2", "f4", "f8", "c8", "c16"]
        for legacy in NAMES:
            for dtype in types:
                cube = (np.arange(60) % 7).astype(dtype).reshape(3, 4, 5)
                scalar = cube[1, 1, 1, ...]
                for array in (cube, cube.T, cube[1:, ::2, 3], cube[:0], cube[1:0:-1], scalar):
                    with self.subTest(legacy=legacy, dtype=dtype, strides=array.strides):
                        self.assertNotEqual(to_ours(array, legacy), REFUSED)
                        back = to_numpy(ours.export_copy(legacy), legacy)
                        np.testing.assert_array_equal(back, array, strict=True)

    def test_a_refused_array_is_still_released(self):
        def read_only(base):
            base.flags.writeable = False
            return base

        for unfit in (read_only, lambda base: base[::-1]):
            base = np.arange(4.0)
            alive = weakref.ref(base)
            self.assertEqual(to_ours(unfit(base)), REFUSED)
            del base
            self.assertIsNone(alive())


if __name__ == "__main__":
    print("NumPy", np.__version__, flush=True)
    unittest.main(verbosity=2)
