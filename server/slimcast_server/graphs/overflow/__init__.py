"""Sums of int8 weights that overflow on x86 without VNNI: finding them, and keeping them exact."""
