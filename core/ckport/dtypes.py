"""A dtype is its NumPy or ml_dtypes name. Knowing its width imports neither."""

from ._ir.dtypes import EXTENDED, STANDARD, from_descr, is_float, itemsize, to_descr, to_numpy

__all__ = ["EXTENDED", "STANDARD", "from_descr", "is_float", "itemsize", "to_descr", "to_numpy"]
